"""Train a model with a recipe: rlhf train +recipe=quickstart [key=value ...]"""

import sys
from collections.abc import Sequence

from rlhf import cli
from rlhf.arguments import make_parser
from rlhf.multirun import run_sweep


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = make_parser("train", __doc__, can_sweep=True).parse_intermixed_args(arguments)
    if options.multirun or "hydra.mode=MULTIRUN" in options.overrides:
        return cli.as_exit_status(lambda: run_sweep(options.overrides, options.config_dir))
    return cli.run_command(cli.train, options)


if __name__ == "__main__":
    sys.exit(main())
