"""The last lines of a run: where its result is, and what can be done with it."""

import shlex
from pathlib import Path

from rlhf.checkpoint.best import MOST_UNSCORED
from rlhf.checkpoint.formats import checkpoint_path
from rlhf.checkpoint.manager import RunState
from rlhf.comparison.telling import closing_verdict
from rlhf.config.schema import Config
from rlhf.config.schema.run import is_lower_better


def closing_lines(config: Config, state: RunState) -> str:
    """Give the run's verdict and its best step, and name the commands that use its result."""
    folder = str(config.run.dir)
    lines = [f"The model is in {folder}/final, and the report beside it."]
    result = shlex.quote(folder)
    scored = shlex.quote(f"run.dir={folder}")
    metric = config.checkpoint.best
    if metric and state.best_step is not None and state.best_score is not None:
        value = -state.best_score if is_lower_better(metric) else state.best_score
        if state.best_step > 0:
            lines.append(
                f"The best step was {state.best_step} of {state.step}: {metric} {value:.4g}."
            )
        elif state.step > 0:
            lines.append(f"Nothing beat the start: {metric} was best at step 0, with {value:.4g}.")
        if 0 < state.best_step < state.step and config.checkpoint.every:
            result += " --best"
            scored = shlex.quote(f"run.resume={checkpoint_path(Path(folder), state.best_step)}")
    elif metric == "eval/reward" and config.eval.every:
        lines.append(
            f"No step is named best: that takes an {metric} with at most {MOST_UNSCORED:.0%} of "
            "the prompts unscored."
        )
    if state.stop_reason is not None and state.step < config.run.steps:
        lines.append("The run was told to stop, and stays finished. To train on, raise run.steps.")
    if not config.eval.every:
        lines.append("No verdict, since nothing was evaluated with eval.every=0.")
    elif state.step > 0:
        has_earlier_best = state.best_step not in (None, 0, state.step)
        lines += closing_verdict(Path(folder), has_earlier_best)

    is_language_model = config.model.kind == "language"
    lines.append("Next:")
    if config.eval.every:
        lines.append(f"  rlhf compare {shlex.quote(folder)}")
    if is_language_model and config.stage != "reward_model":
        lines.append(f"  rlhf chat {result}")
    # Another process could not get at the objects that were passed to `rlhf.fit`.
    if "'python:" not in repr([config.data, config.reward, config.env, config.agent]):
        lines.append(f"  rlhf evaluate {scored}")
    if is_language_model:
        lines.append(f"  rlhf export {result} {shlex.quote(folder + '-export')}")
    lines.append(f"  rlhf report {shlex.quote(folder)}")
    return "\n".join(lines)
