"""A key that the run never reads gets a warning, and no recipe of ours has one."""

import pytest

from rlhf.config.ignored import ignored_key_warnings
from rlhf.config.keys import OPTIONS, Tag, has_tag, tagged
from rlhf.config.loader import load_config
from rlhf.config.recipes import recipe_files
from rlhf.config.schema.option import EVERY_RUN


def warnings_for(recipe, *overrides):
    config = load_config([f"+recipe={recipe}", "hardware=cpu", *overrides])
    return list(ignored_key_warnings(config))


@pytest.mark.parametrize(
    ("recipe", "override"),
    [
        ("quickstart", "supervised.epochs=2"),
        ("quickstart", "env.count=2"),
        ("quickstart", "algorithm.correction_floor=0.5"),
        ("quickstart", "sandbox.memory_mb=99"),
        ("sentiment_sft", "kl.coef=0.5"),
        ("sentiment_sft", "teacher.name=big"),
        ("sentiment_sft", "algorithm.loss.clip_low=0.1"),
        ("sentiment_sft", "eval.temperature=1"),
        ("sentiment_rm", "supervised.beta=0.5"),
        ("gsm8k_sft", "rollout.samples=4"),
        ("cartpole_ppo", "run.epochs=2"),
    ],
)
def test_an_ignored_key_is_named(recipe, override):
    (warning,) = warnings_for(recipe, override)
    assert warning.startswith(f"{override.partition('=')[0]} has no effect")


def test_a_supervised_stage_that_samples_reads_the_keys_of_sampling():
    assert warnings_for("gsm8k_sft", "eval.temperature=1", "rollout.max_new_tokens=9") == []


def test_the_warning_is_printed_and_says_what_to_use(runs):
    output = runs.train("supervised.epochs=2", "run.steps=0", "eval.every=0").output
    assert "Warning: supervised.epochs has no effect with stage=rl. For passes over" in output


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipe_files())
def test_our_recipes_set_no_key_in_vain(recipe):
    assert warnings_for(recipe) == []


def test_each_option_is_read_by_some_kind_of_run():
    for option in OPTIONS.values():
        assert set() < set(option.metadata["read_by"]) <= {*EVERY_RUN, "sampling"}


def test_a_tag_covers_its_section_and_the_keys_inside_an_option():
    assert has_tag("model.lora.rank", Tag.FIXED)
    assert has_tag("model.lora.rank", Tag.ENCODING)
    assert has_tag("reward.terms.short.function", Tag.REWARD)
    assert has_tag("data.chat", Tag.RECORDED)
    assert not has_tag("data.chat_template", Tag.RECORDED)


def test_the_options_in_the_key_of_stored_vstar_caches_stay_the_same():
    reward = "function kwargs model label url judge rubric terms on_failure failure_score normalize"
    reward += " clip min_length unfinished_score unfinished_penalty mask_unfinished"
    reward += " overlong_buffer overlong_factor"
    env = "name kwargs tools max_turns max_turn_tokens timeout_seconds count steps"
    expected = {f"reward.{key}" for key in reward.split()} | {f"env.{key}" for key in env.split()}
    assert set(tagged(Tag.VSTAR)) == expected
