"""Write a run's or a checkpoint's model as a folder for stock transformers, peft and vLLM."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rlhf import cli
from rlhf.arguments import add_result_arguments
from rlhf.tracking.console import show_messages

_DTYPES = ("float32", "bfloat16", "float16")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser("rlhf export", description=__doc__)
    add_result_arguments(parser)
    parser.add_argument("output", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into its base")
    parser.add_argument(
        "--dtype", choices=_DTYPES, default="float32", help="default: float32, which is exact"
    )
    parser.add_argument(
        "--push", metavar="REPO", help="also upload it to the hub; a new repository is private"
    )
    options = parser.parse_args(arguments)
    return cli.as_exit_status(lambda: _export(options))


def _export(options: argparse.Namespace) -> None:
    show_messages()
    from rlhf.results.export import export_result
    from rlhf.results.stored import find_result

    result = find_result(options.result, options.best, options.base, options.trust_remote_code)
    output = options.output.expanduser()
    export_result(result, output, options.merge, options.dtype, options.push)


if __name__ == "__main__":
    sys.exit(main())
