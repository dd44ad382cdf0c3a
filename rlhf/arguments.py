"""The arguments that commands share: overrides, Hydra's flags, and the name of a result."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from rlhf.config.application import describe_config, describe_hydra
from rlhf.config.migration import answer_foreign_key
from rlhf.config.recipes import algorithm_files, recipe_files
from rlhf.errors import UserError
from rlhf.tracking.console import printable

_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class _Parser(argparse.ArgumentParser):
    """Answers an option in the style of TRL's command, such as `--num_generations 4`."""

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            message += ". Write options as key=value."
            for name in re.findall(r" --(\w+)", message):
                if answer := answer_foreign_key(name):
                    message += f"\n--{name}: {answer}"
        super().error(printable(message))


def make_parser(name: str, description: str, *, can_sweep: bool = False) -> argparse.ArgumentParser:
    """Return the parser of the command `rlhf NAME`, which takes a config."""
    recipes = _listing("+recipe=", recipe_files())
    algorithms = _listing("algorithm=", algorithm_files())
    parser = _Parser(
        f"rlhf {name}",
        description=description,
        epilog=f"{recipes}\n\n{algorithms}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="+recipe=NAME, then any keys to change"
    )
    parser.add_argument(
        "-cd", "--config-dir", metavar="FOLDER", help="look for config groups here too"
    )
    modes = parser.add_mutually_exclusive_group()
    if can_sweep:
        modes.add_argument(
            "-m",
            "--multirun",
            action="store_true",
            help="one run for each combination, as in run.seed=0,1",
        )
    modes.add_argument(
        "-c", "--cfg", choices=("job", "hydra", "all"), help="print the config, and run nothing"
    )
    modes.add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=_INFO_TOPICS,
        help="print what Hydra composes, and run nothing",
    )
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve each ${...}")
    return parser


def add_result_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments by which a command is told which trained weights to use."""
    parser.add_argument(
        "result",
        type=Path,
        metavar="RUN_OR_CHECKPOINT",
        help="a run folder, a checkpoint, a run's final/ or an export",
    )
    parser.add_argument("--best", action="store_true", help="the run's best step, not its last")
    parser.add_argument(
        "--base", metavar="MODEL", help="the model that the run began from, if it has moved"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let the model run its own Python code"
    )


def requested_description(options: argparse.Namespace) -> str | None:
    """Return what `--cfg` or `--info` asks to see, or None if the command is to run."""
    if options.cfg is not None:
        return describe_config(
            options.overrides, options.config_dir, options.cfg, options.package, options.resolve
        )
    if options.resolve or options.package is not None:
        raise UserError("--resolve and --package go with --cfg, as in --cfg job --resolve.")
    if options.info is not None:
        return describe_hydra(options.overrides, options.config_dir, options.info)
    return None


def _listing(title: str, files: dict[str, Path]) -> str:
    """List each file's name with the comment that opens it."""
    lines = [title]
    for name, path in files.items():
        text = path.read_text("utf-8", "replace")
        text = text.removeprefix("# @package _global_\n")
        summary = text.partition("\n")[0].lstrip("# ")
        lines.append(printable(f"  {name:<17} {summary}"))
    return "\n".join(lines)
