"""Decide whether and where a run is logged to W&B, from our keys and wandb's own settings.

Nothing here prompts the user or contacts W&B. wandb is imported only when it is needed, since
that takes about a second.
"""

import logging
from typing import Any

from rlhf.config.schema import WandbConfig
from rlhf.errors import UserError, first_line

logger = logging.getLogger(__name__)


def choose_mode(options: WandbConfig) -> str:
    """Return "online", "offline" or "disabled". If `auto` turns W&B off, one line says why."""
    mode = options.mode
    if mode == "auto":
        mode = _automatic_mode()
    elif mode == "online" and not is_logged_in():
        raise UserError(
            "wandb.mode=online, but you are not logged in. Run `wandb login`, or set "
            "wandb.mode=offline."
        )
    if mode != "disabled":
        _check_labels(options)
    return mode


def _automatic_mode() -> str:
    try:
        mode = library_settings().mode
        if mode in ("offline", "dryrun"):
            return "offline"
        if mode == "disabled":
            advice = "WANDB_MODE or `wandb disabled` says so. To turn it on, set wandb.mode=online."
        elif is_logged_in():
            return "online"
        else:
            advice = (
                "you are not logged in. To turn it on, run `wandb login`, or set "
                "wandb.mode=offline."
            )
    except UserError as error:
        logger.warning("W&B is off. %s", error)
        return "disabled"
    logger.info("W&B is off, because %s", advice)
    return "disabled"


def library_settings() -> Any:
    """Return the settings that wandb takes from its files and environment variables."""
    import wandb
    from wandb.sdk import wandb_setup

    # wandb reads its variables once, but a notebook may change them between two runs.
    if wandb.run is None and wandb_setup.singleton().did_environment_change():
        wandb.teardown()
    try:
        return wandb_setup.singleton().settings
    except (ValueError, wandb.Error) as error:
        wandb.teardown()
        raise UserError(f"Mend your WANDB_ variables: {_describe(error)}") from error


def is_logged_in() -> bool:
    """Return whether wandb has credentials for the host that it is set to use."""
    import wandb
    from wandb.sdk.lib import wbauth

    host = library_settings().base_url
    try:
        credentials = wbauth.authenticate_session(
            host=host, source="rlhf", prompt=False, verify=False, update_session=False
        )
    except wandb.Error as error:
        raise UserError(
            f"The W&B login cannot be used: {first_line(error)} Mend it, or run "
            "`wandb login --relogin`."
        ) from error
    return credentials is not None


def project_name(options: WandbConfig) -> str:
    """Return `wandb.project`, or else the project of wandb's own settings, or else ours."""
    return options.project or library_settings().project or "rlhf"


def _check_labels(options: WandbConfig) -> None:
    """Refuse now what W&B would refuse once the model has loaded."""
    import wandb

    labels = {
        "wandb.project": {"project": project_name(options)},
        "wandb.tags": {"run_tags": tuple(options.tags)},
    }
    for key, setting in labels.items():
        try:
            wandb.Settings.model_validate(setting)
        except (ValueError, wandb.Error) as error:
            raise UserError(f"W&B does not accept {key}: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    """Describe a refused setting. Pydantic's full message would quote the value, perhaps a key."""
    if hasattr(error, "errors"):
        detail = error.errors()[0]
        return f"{detail['loc'][0]}: {detail['msg']}"
    return first_line(error)
