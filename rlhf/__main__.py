"""The `rlhf` command. `rlhf NAME` does the same as `python -m rlhf.NAME`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "train a model with a recipe",
    "evaluate": "score a model, a run or a checkpoint",
    "compare": "say whether a run, a checkpoint or an export is better than another",
    "export": "write a result for transformers, peft and vLLM",
    "chat": "talk to a result, beside the model that it began from",
    "report": "write an HTML page that shows or compares runs",
    "dashboard": "save a ready W&B dashboard",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the first argument names, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    listing = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "rlhf",
        usage="rlhf COMMAND [arguments]",
        description=f"Reinforcement learning for language models.\n\n{listing}",
        epilog="Start with `rlhf train +recipe=quickstart`. Each command has its own --help.",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those above")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    # `python -m` does this too, so that a config can name a module of the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return int(importlib.import_module(f"rlhf.{command}").main(arguments[1:]))


if __name__ == "__main__":
    sys.exit(main())
