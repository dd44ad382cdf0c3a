"""Each released recipe resolves to the config that it was released with, so its runs resume."""

import json
from dataclasses import asdict

import pytest

from rlhf.config.keys import OPTIONS, flatten
from rlhf.config.loader import load_config
from tests.config.record_recipes import RECORD

RELEASED = json.loads(RECORD.read_text())
DEFAULTS = RELEASED.pop("defaults")


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_recipe_keeps_its_values(name):
    recipe, hardware = name.split()
    values = flatten(asdict(load_config([f"+recipe={recipe}", f"hardware={hardware}"])))
    added_options = OPTIONS.keys() - DEFAULTS.keys()
    released_values = {key: value for key, value in values.items() if key not in added_options}
    expected = DEFAULTS | RELEASED[name]
    # On a GPU the microbatch now follows the free memory. No result or resume depends on its size.
    if hardware == "gpu" and not recipe.startswith("tldr"):
        expected["update.microbatch_tokens"] = "auto"
    assert released_values == expected
