"""Each released recipe resolves to the config that it was released with, so its runs resume."""

import json

import pytest

from rlhf.checkpoint.changes import check_same_settings
from rlhf.checkpoint.retuned import differences
from rlhf.config.keys import OPTIONS, RETIRED, flatten, with_changes
from rlhf.config.loader import load_config
from rlhf.config.secrets import stored_form
from rlhf.config.stored import stored_settings
from rlhf.errors import UserError
from tests.config.record_recipes import RECORD

RELEASED = json.loads(RECORD.read_text())
DEFAULTS = {key: value for key, value in RELEASED.pop("defaults").items() if key not in RETIRED}
# These stand for the released values, unless the stage or the environment says otherwise.
NEW_DEFAULTS = {"wandb.project": None, "checkpoint.best": "auto", "rollout.max_rows": None}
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
    config = load_config([f"+recipe={recipe}", f"hardware={hardware}"])
    values = flatten(stored_form(config))
    added_options = OPTIONS.keys() - DEFAULTS.keys()
    released_values = {key: value for key, value in values.items() if key not in added_options}
    expected = DEFAULTS | NEW_DEFAULTS | RELEASED[name]
    # On a GPU the microbatch now follows the free memory. No result or resume depends on its size.
    if hardware == "gpu" and not recipe.startswith("tldr"):
        expected["update.microbatch_tokens"] = "auto"
    if recipe == "guess_number":
        check_same_settings(dict.fromkeys(RETUNED, "changed"), has_critic=False)
        expected |= RETUNED
    # Lambda is settled later unless a recipe pins it, and a stored run keeps its own.
    if "algorithm.advantage.lam" not in values:
        assert expected.pop("algorithm.advantage.lam", 0.95) == 0.95
    # What has been retuned since goes back to its released value when a stored run is resumed.
    kept = differences(expected, config)
    if not (recipe == "gsm8k_ppo_350m" or (recipe.startswith("gsm8k") and hardware == "cpu")):
        assert kept.keys() <= {"optim.lr", "kl.horizon", "critic.lr"}
    resumed = flatten(stored_form(with_changes(config, kept)))
    assert {key: resumed[key] for key in released_values} == expected


def test_a_retired_key_is_passed_over_in_a_stored_config_and_refused_if_typed(tmp_path):
    stored = {"model": {"attention": "flex"}, "rollout": {"compile": True, "prompts": 7}}
    (tmp_path / "config.yaml").write_text(json.dumps(stored))
    options = ["model.name=a", "data.path=b", "reward.function=c.py:d"]
    assert load_config([f"+recipe={tmp_path / 'config.yaml'}", *options]).rollout.prompts == 7
    assert stored_settings(stored, ("model.", "rollout.")).rollout.prompts == 7
    with pytest.raises(UserError, match="Leave it out"):
        load_config([*options, "rollout.compile=true"])
