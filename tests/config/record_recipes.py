"""Record each recipe's resolved config in released_recipes.json.

Run this file with a checkout of the release on PYTHONPATH. It keeps the defaults once, and for
each recipe and hardware only the keys that differ from them.
"""

import json
from dataclasses import asdict
from pathlib import Path

from rlhf.config.keys import flatten
from rlhf.config.loader import load_config
from rlhf.config.recipes import recipe_files
from rlhf.config.schema import Config

RECORD = Path(__file__).with_name("released_recipes.json")


def record():
    defaults = flatten(asdict(Config()))
    entries = {"defaults": defaults}
    for recipe in recipe_files():
        for hardware in ("cpu", "gpu"):
            values = flatten(asdict(load_config([f"+recipe={recipe}", f"hardware={hardware}"])))
            entries[f"{recipe} {hardware}"] = {
                key: value
                for key, value in values.items()
                if key not in defaults or value != defaults[key]
            }
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in entries.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
