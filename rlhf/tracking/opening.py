"""Open the tracker of a run, with the dashboards that its config asks for."""

from rlhf.checkpoint.manager import CheckpointManager
from rlhf.config.schema import Config
from rlhf.config.secrets import stored_form
from rlhf.distributed.world import World
from rlhf.tracking.diagnosis import DiagnosisSettings, Diagnostician
from rlhf.tracking.record import Dashboard
from rlhf.tracking.tensorboard_log import TensorBoardLog
from rlhf.tracking.tracker import Tracker
from rlhf.tracking.wandb_log import WandbLog
from rlhf.tracking.wandb_settings import choose_mode
from rlhf.utils.plugins import require_package


def check_tracking(config: Config, world: World) -> str:
    """Check the dashboards' settings, and return the W&B mode. Every rank must call this."""
    if config.run.tensorboard:
        require_package("tensorboard", "run.tensorboard=true")
    return world.on_main(lambda: choose_mode(config.wandb))


def open_tracker(
    config: Config,
    world: World,
    checkpoints: CheckpointManager,
    wandb_mode: str,
    expects_an_end: bool,
) -> Tracker:
    """Open the tracker, once the logs have been cut back to the checkpoint."""
    folder = checkpoints.path
    diagnostician = Diagnostician(_diagnosis_settings(config, expects_an_end))
    dashboards: list[Dashboard] = []
    if world.is_main:
        diagnostician.resume(folder)
        if config.run.tensorboard:
            dashboards.append(TensorBoardLog(folder))
        if wandb_mode != "disabled":
            run_id = checkpoints.run_id
            stored_config = stored_form(config)
            dashboards.append(WandbLog(config.wandb, wandb_mode, run_id, folder, stored_config))
    return Tracker(
        folder=folder,
        world=world,
        steps=config.run.steps,
        reward_terms=list(config.reward.terms),
        progress=world.progress,
        diagnostician=diagnostician,
        append_logs=checkpoints.append_logs,
        dashboards=dashboards,
    )


def _diagnosis_settings(config: Config, expects_an_end: bool) -> DiagnosisSettings:
    return DiagnosisSettings(
        is_choice_policy=config.model.kind == "choice",
        uses_bf16=config.model.precision == "bf16",
        uses_vllm=config.vllm.is_used,
        uses_gspo=config.algorithm.loss.get("name") == "gspo",
        kl_target=config.kl.target,
        max_new_tokens=config.rollout.max_new_tokens,
        expects_an_end=expects_an_end,
    )
