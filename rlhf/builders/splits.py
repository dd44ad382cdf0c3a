"""Read a command's sources, and keep what was trained on out of what is evaluated."""

import logging
from dataclasses import replace
from pathlib import Path

from rlhf.checkpoint.selection import trained_config
from rlhf.config.schema import Config, DataConfig
from rlhf.data.splits import EvalSources, Source, load_sources, mark_trained_prompts
from rlhf.errors import UserError

logger = logging.getLogger(__name__)


def read_sources(
    config: Config, data: DataConfig, for_training: bool
) -> tuple[list[Source], EvalSources]:
    """Return the sources that the model is or was trained on, and those of each evaluation set."""
    run = None if for_training else trained_config(config)
    keeps_trained_prompts = data.hold_out == "rows"
    if run is not None and data.hold_out == "auto":
        data = replace(data, hold_out=run.data.hold_out)
    if run is not None and not run.data.strict:
        data = replace(data, strict=False)
    needs_eval = config.eval.every > 0 or not for_training
    training, evaluation = load_sources(data, needs_eval, for_training, config.is_interactive)
    if run is not None:
        training = _trained_sources(run, data, evaluation)
    for name, sources in evaluation.items():
        labels = "; ".join(source.label for source in sources)
        logger.info("Evaluating%s on %s.", f" {name}" if name else "", labels)

    as_read = {
        name: [replace(source, by_row=keeps_trained_prompts) for source in sources]
        for name, sources in evaluation.items()
    }
    has_trained = bool(training) and (run or config).run.steps > 0
    # An environment or an agent hides the task behind the prompt, so equal prompts are no leak.
    if not evaluation or not has_trained or config.is_interactive:
        return training, as_read

    marked = mark_trained_prompts(evaluation, training)
    for source in (source for sources in marked.values() for source in sources if source.trained):
        if keeps_trained_prompts:
            verdict = "With data.hold_out=rows they are scored all the same."
        elif next(source.rows(), None) is not None:
            verdict = "They are left out of the scores, and counted in eval/dropped."
        else:
            raise UserError(
                f"Every prompt of {source.label} is in the training data, so none is held out. "
                "Name other rows in data.eval_path, or set data.hold_out=rows to score these."
            )
        logger.warning(
            "%d rows of %s have a prompt that is in the training data. %s",
            len(source.trained),
            source.label,
            verdict,
        )
    return training, as_read if keeps_trained_prompts else marked


def is_same_data(path: str, earlier_path: str) -> bool:
    """Whether `path` names what a run was trained on, which may have been moved since."""
    now, earlier = Path(path).expanduser(), Path(earlier_path)
    has_moved = now.name == earlier.name and now.exists() and not earlier.exists()
    return has_moved or now.resolve() == earlier.resolve()


def _trained_sources(run: Config, data: DataConfig, evaluation: EvalSources) -> list[Source]:
    """Return the rows that a stored run was trained on, if they can still be read."""
    trained = run.data
    if is_same_data(data.path, trained.path):
        trained = replace(trained, path=data.path)
    # Only the training data's own splits decide which of its rows were held out.
    needs_eval = run.eval.every > 0 and trained.eval_path is None
    try:
        sources, _ = load_sources(trained, needs_eval, True, run.is_interactive)
    except UserError as error:
        logger.warning(
            "The run's training data is not at hand, so these prompts are not known to be held "
            "out. (%s)",
            error,
        )
        return []
    whole = {source.data.path for source in sources if not source.excluded}
    for source in evaluation.get("", ()):
        if source.included is not None and source.data.path in whole:
            raise UserError(
                f"The run was trained on all the rows of {source.data.path}, and held none out. "
                "Name other rows in data.eval_path."
            )
    return sources
