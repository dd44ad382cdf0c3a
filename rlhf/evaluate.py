"""Score a model, a run or a checkpoint on a recipe's task.

  rlhf evaluate +recipe=NAME model.name=FOLDER [key=value ...]
  rlhf evaluate run.dir=RUN [key=value ...]
  rlhf evaluate run.resume=CHECKPOINT [key=value ...]

Without +recipe, a run or a checkpoint is scored with its own config. With another data.path, it
is scored on that data.
"""

import json
import logging
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf import cli
from rlhf.arguments import make_parser
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.utils.files import check_output_file, write_output

if TYPE_CHECKING:
    from rlhf.distributed.world import World

logger = logging.getLogger("rlhf.evaluate")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = make_parser("evaluate", __doc__)
    parser.add_argument(
        "--output",
        type=Path,
        help="a new file for each response or example, with its score; default: under "
        "runs/evaluations/",
    )
    options = parser.parse_intermixed_args(arguments)
    typed = _typed_values(options.overrides)
    with tempfile.TemporaryDirectory() as scratch:

        def add_stored_recipe() -> None:
            if recipe := _stored_recipe(typed, Path(scratch)):
                options.overrides.insert(0, f"+recipe={recipe}")

        if status := cli.as_exit_status(add_stored_recipe):
            return status
        job = partial(_evaluate, typed_keys=typed.keys(), output=options.output)
        return cli.run_command(job, options)


def _evaluate(
    config: Config, world: "World", typed_keys: Collection[str], output: Path | None
) -> None:
    from rlhf.core.evaluator import evaluation_rows
    from rlhf.run.plan import open_evaluator
    from rlhf.run.settle import settle_evaluation

    if output is not None:
        world.on_main(lambda: check_output_file(output))
    config = settle_evaluation(config, typed_keys, world)
    if config.run.resume == "auto":  # A checkpoint has been named with its step.
        logger.info("Scoring %s", config.model.name)
    with world.propagate_errors():
        config = _following_new_data(config, typed_keys)
    with open_evaluator(config, world) as evaluator:
        metrics, episodes = evaluator.evaluate()
    # A supervised stage scores written examples, and samples only if it has a reward.
    rows = [row for row in evaluation_rows(evaluator, episodes, 0, world) if "response" in row]
    rows = rows or getattr(evaluator, "scores", [])
    try:
        world.on_main(lambda: _save_rows(rows, output))
    except RunError as error:
        if output is not None:
            raise
        logger.warning("The rows' scores are not saved. %s", error)
    finally:  # A file that cannot be written does not cost the figures.
        _print_metrics(metrics)


def _following_new_data(config: Config, typed_keys: Collection[str]) -> Config:
    """If a run is given another `data.path` than it trained on, score that and nothing else."""
    from rlhf.checkpoint.selection import trained_config
    from rlhf.run.task import is_same_data

    path = config.data.path
    if "data.path" not in typed_keys or "data.eval_path" in typed_keys:
        return config
    run = trained_config(config)
    if run is None or is_same_data(path, run.data.path):
        return config
    changes: dict[str, Any] = {"data.eval_path": path}
    if "data.eval_split" not in typed_keys:
        changes["data.eval_split"] = config.data.split if "data.split" in typed_keys else None
    if not any(key.startswith("data.eval_sets") for key in typed_keys):
        changes["data.eval_sets"] = {}
    return with_changes(config, changes)


def _save_rows(rows: list[dict[str, Any]], output: Path | None) -> None:
    """Write a line for each row. That of a response is as in a run's samples.jsonl."""
    from rlhf.checkpoint.run_folder import new_run_path
    from rlhf.tracking.rows import json_safe

    default = new_run_path()
    path = output or default.parent / "evaluations" / f"{default.name}.jsonl"
    write_output(path, "".join(json.dumps(json_safe(row)) + "\n" for row in rows))
    logger.info("The %s are in %s.", "responses" if "response" in rows[0] else "scores", path)


def _print_metrics(metrics: Mapping[str, float]) -> None:
    from rlhf.comparison.reward_models import reward_model_lines

    for name, value in metrics.items():
        if f"{name}_stderr" in metrics:
            logger.info("%-24s %9.4f +- %.4f", name, value, metrics[f"{name}_stderr"])
        elif not name.endswith("_stderr"):
            logger.info("%-24s %9.4f", name, value)
    for line in reward_model_lines(metrics):
        logger.info("%s", line)
    logger.info("%s", json.dumps(metrics))  # Scripts read this last line.


def _typed_values(overrides: Sequence[str]) -> dict[str, str]:
    """Return the text that the command line gives for each key."""
    parts = [override.lstrip("+").partition("=") for override in overrides]
    return {key: text.strip("'\"") for key, _, text in parts}


def _stored_recipe(typed: Mapping[str, str], scratch: Path) -> Path | None:
    """Return the config of the named checkpoint or run, unless a recipe is named as well."""
    if "recipe" in typed or not typed.keys() & {"run.resume", "run.dir"}:
        return None
    from rlhf.checkpoint.selection import stored_recipe

    return stored_recipe(typed.get("run.dir"), typed.get("run.resume", "auto"), scratch)


if __name__ == "__main__":
    sys.exit(main())
