"""Evaluate a model on a recipe's task: python -m rlhf.evaluate +recipe=NAME model.name=FOLDER [key=value ...]"""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlhf import cli
from rlhf.config.schema import Config

if TYPE_CHECKING:
    from rlhf.distributed.world import World


def _evaluate(config: Config, world: "World") -> None:
    from rlhf.builders.runs import open_evaluator

    with open_evaluator(config, world) as evaluator:
        metrics, _ = evaluator.evaluate()
    for name, value in metrics.items():
        if not name.endswith("_stderr"):
            error = f" +- {metrics[f'{name}_stderr']:.4f}" if f"{name}_stderr" in metrics else ""
            cli.logger.info("%-24s %9.4f%s", name, value, error)
    cli.logger.info("%s", json.dumps(metrics))  # the last line, for scripts


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.main(_evaluate, cli.make_parser("evaluate", __doc__).parse_args(arguments).overrides)


if __name__ == "__main__":
    sys.exit(main())
