"""Each released recipe resolves to the config that it was released with, so its runs resume."""

import json
from dataclasses import asdict

import pytest

from rlhf.checkpoint.changes import check_same_settings
from rlhf.config.keys import OPTIONS, flatten
from rlhf.config.loader import load_config
from tests.config.record_recipes import RECORD

RELEASED = json.loads(RECORD.read_text())
DEFAULTS = RELEASED.pop("defaults")
# These stand for the released values, unless the stage or the environment says otherwise.
NEW_DEFAULTS = {"wandb.project": None, "checkpoint.best": "auto"}
# `guess_number` was released with settings that failed on some seeds. A resume accepts these.
RETUNED = {
    "algorithm.entropy_coef": 0.1,
    "eval.every": 20,
    "optim.lr": 4e-5,
    "optim.schedule": "linear",
    "run.steps": 80,
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_recipe_keeps_its_values(name):
    recipe, hardware = name.split()
    values = flatten(asdict(load_config([f"+recipe={recipe}", f"hardware={hardware}"])))
    added_options = OPTIONS.keys() - DEFAULTS.keys()
    released_values = {key: value for key, value in values.items() if key not in added_options}
    expected = DEFAULTS | NEW_DEFAULTS | RELEASED[name]
    # On a GPU the microbatch now follows the free memory. No result or resume depends on its size.
    if hardware == "gpu" and not recipe.startswith("tldr"):
        expected["update.microbatch_tokens"] = "auto"
    if recipe == "guess_number":
        check_same_settings(dict.fromkeys(RETUNED, "changed"), has_critic=False)
        expected |= RETUNED
    if recipe == "gsm8k_ppo_350m":  # It has always been evaluated on the test split.
        expected |= {"data.eval_split": "test", "checkpoint.best": None}
    # Lambda is settled later unless a recipe pins it, and the default critic needs no rate.
    # A stored run keeps both.
    if "algorithm.advantage.lam" not in values:
        assert expected.pop("algorithm.advantage.lam", 0.95) == 0.95
    if values["critic.lr"] is None:
        expected["critic.lr"] = None
    assert released_values == expected
