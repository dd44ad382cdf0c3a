"""Train a model with a recipe: python -m rlhf.train +recipe=quickstart [key=value ...]"""

import sys
from collections.abc import Sequence

from rlhf import cli
from rlhf.multirun import run_sweep


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("train", __doc__)
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="one run for each combination, as in run.seed=0,1",
    )
    options = parser.parse_intermixed_args(arguments)
    if options.multirun:
        return cli.as_exit_status(lambda: run_sweep(options.overrides))
    return cli.main(cli.train, options.overrides)


if __name__ == "__main__":
    sys.exit(main())
