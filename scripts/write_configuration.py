"""Rewrite the tables of options in docs/configuration.md and docs/migrating.md from the code.

Run `python -m scripts.write_configuration`.
"""

import json
from operator import attrgetter
from pathlib import Path

from rlhf.config.keys import OPTIONS
from rlhf.config.migration import EQUIVALENTS
from rlhf.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MIGRATION_PAGE = PAGE.with_name("migrating.md")


def page() -> str:
    introduction, heading, _ = PAGE.read_text("utf-8").partition("## Keys\n")
    lines = [introduction + heading, "| Key | Default | Meaning |", "|---|---|---|"]
    for key, option in OPTIONS.items():
        default = json.dumps(attrgetter(key)(Config())).strip('"')
        choices = ", ".join(f"`{choice}`" for choice in option.metadata["choices"])
        meaning = option.metadata["meaning"]
        if choices and option.type != int | str:
            meaning += f" It is one of {choices}."
        default_cell = f"`{default}`" if default else ""
        lines.append(f"| `{key}` | {default_cell} | {meaning} |")
    return "\n".join(lines) + "\n"


def migration_page() -> str:
    text = MIGRATION_PAGE.read_text("utf-8")
    introduction, heading, _ = text.partition("| Here | TRL | verl | Note |\n")
    lines = [introduction + heading + "|---|---|---|---|"]
    for *columns, note in EQUIVALENTS:
        cells = [", ".join(f"`{name}`" for name in column.split()) for column in columns]
        lines.append(f"| {' | '.join(cells)} | {note} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    MIGRATION_PAGE.write_text(migration_page(), "utf-8")
