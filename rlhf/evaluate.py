"""Score a model, a run or a checkpoint on a recipe's task.

  rlhf evaluate +recipe=NAME model.name=FOLDER [key=value ...]
  rlhf evaluate run.dir=RUN [key=value ...]
  rlhf evaluate run.resume=CHECKPOINT [key=value ...]

Without +recipe, a run or a checkpoint is scored with its own config.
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
from rlhf.config.schema import Config
from rlhf.errors import RunError, UserError
from rlhf.utils.files import write_text, writing

if TYPE_CHECKING:
    from rlhf.distributed.world import World

logger = logging.getLogger("rlhf.evaluate")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = make_parser("evaluate", __doc__)
    parser.add_argument(
        "--output", type=Path, help="the file for the responses; default: under runs/evaluations/"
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
    from rlhf.builders.runs import open_evaluator
    from rlhf.builders.settle import settle_evaluation
    from rlhf.tracking.rows import gather_sample_rows

    if output is not None and world.on_main(output.exists):
        raise UserError(f"--output {output} exists. Choose a new name.")
    config = settle_evaluation(config, typed_keys, world)
    with open_evaluator(config, world) as evaluator:
        metrics, episodes = evaluator.evaluate()
    if rows := gather_sample_rows(episodes, 0, "eval", world):
        _save_samples(rows, output)
    for name, value in metrics.items():
        if f"{name}_stderr" in metrics:
            logger.info("%-24s %9.4f +- %.4f", name, value, metrics[f"{name}_stderr"])
        elif not name.endswith("_stderr"):
            logger.info("%-24s %9.4f", name, value)
    logger.info("%s", json.dumps(metrics))  # Scripts read this last line.


def _save_samples(rows: list[dict[str, Any]], output: Path | None) -> None:
    """Write the rows as in a run's samples.jsonl. A failure does not cost the scores."""
    from rlhf.checkpoint.run_folder import new_run_path

    default = new_run_path()
    path = output or default.parent / "evaluations" / f"{default.name}.jsonl"
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    except RunError as error:
        logger.warning("The responses are not saved. %s", error)
    else:
        logger.info("The responses are in %s.", path)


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
