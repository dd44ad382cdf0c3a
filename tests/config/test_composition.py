"""Recipes, presets, algorithm files and overrides, and the order in which they win."""

import itertools
import zipfile
from dataclasses import asdict

import pytest

from rlhf.config.loader import load_config
from rlhf.config.recipes import algorithm_files, recipe_files
from rlhf.errors import UserError
from rlhf.run.algorithm import build_algorithm
from scripts import write_configuration
from tests.helpers import launching
from tests.helpers.running import ROOT


def config_of(*overrides):
    return load_config(["hardware=cpu", *overrides])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipe_files())
def test_algorithms_swap_in_over_every_rl_recipe_of_a_language_model(recipe):
    unchanged = config_of(f"+recipe={recipe}")
    if unchanged.stage != "rl":
        with pytest.raises(UserError, match="RL recipes only"):
            config_of(f"+recipe={recipe}", "algorithm=grpo")
    elif unchanged.model.kind == "language":
        # All meet the recipe that sets the most, and every fifth meets each other one.
        names = list(algorithm_files())[:: 1 if recipe == "gsm8k_dapo" else 5]
        for name, hardware in zip(names, itertools.cycle(["cpu", "gpu"])):
            config = config_of(f"+recipe={recipe}", f"algorithm={name}", f"hardware={hardware}")
            assert config.algorithm.name == name
            build_algorithm(config)  # This refuses parts that do not fit the rest of the config.


def test_the_released_algorithms_are_offered():
    names = "ppo grpo dr_grpo dapo rloo reinforce_pp remax gspo cispo m2po apo rebel"
    assert set(algorithm_files()) >= set(names.split())


def test_the_gpu_preset_of_gsm8k_has_the_published_settings():
    config = config_of("+recipe=gsm8k_ppo", "hardware=gpu")
    assert config.model.name == "Qwen/Qwen2.5-0.5B-Instruct"
    assert (config.rollout.prompts, config.update.minibatches, config.run.steps) == (256, 4, 435)
    assert (config.optim.lr, config.critic.lr, config.critic.kind) == (1e-6, 1e-5, "separate")
    assert (config.kl.coef, config.kl.placement, config.algorithm.advantage["lam"]) == (
        0.001,
        "reward",
        1.0,
    )
    assert not config.reward.kwargs


def test_a_swapped_algorithm_leaves_nothing_of_the_old_one():
    config = config_of("+recipe=gsm8k_dapo", "algorithm=rloo", "hardware=gpu")
    assert asdict(config.algorithm) == asdict(
        config_of("+recipe=quickstart", "algorithm=rloo").algorithm
    )
    assert (config.reward.overlong_buffer, config.rollout.samples, config.kl.placement) == (
        0,
        4,
        "reward",
    )
    assert (
        config_of("+recipe=gsm8k_ppo", "algorithm=grpo", "hardware=gpu").algorithm.entropy_coef == 0
    )


@pytest.mark.parametrize("step", [1, -1])
def test_the_command_line_wins_in_any_order(step):
    overrides = [
        "rollout.samples=3",
        "algorithm.loss.clip_high=0.5",
        "algorithm=dapo",
        "+recipe=gsm8k_ppo",
    ]
    config = config_of(*overrides[::step], "rollout.max_new_tokens=50")
    assert (
        config.rollout.samples,
        config.algorithm.loss["clip_high"],
        config.reward.overlong_buffer,
    ) == (3, 0.5, 10)


def test_another_reward_replaces_the_recipes_with_its_options():
    reward = config_of("+recipe=gsm8k_ppo", "reward.model=some/model").reward
    assert (reward.function, reward.kwargs) == (None, {})
    reward = config_of("+recipe=sentiment_ppo", "reward.function=f.py:g").reward
    assert (reward.model, reward.label) == (None, None)


def test_a_users_recipe_inherits_from_ours_beside_a_malformed_one(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart]\nrun: {steps: 3}\n")
    (tmp_path / "broken.yaml").write_text("run: [")
    config = config_of(f"+recipe={tmp_path}/mine.yaml")
    assert (config.run.steps, config.data.path) == (3, "builtin:word_problems")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".YAML", ".yml"])
def test_a_recipe_is_read_by_path_or_name_however_it_is_saved(
    tmp_path, monkeypatch, suffix, encoding
):
    (tmp_path / f"parent{suffix}").write_text("defaults: [quickstart]\nrun: {seed: 7}", encoding)
    recipe = tmp_path / f"mine{suffix}"
    recipe.write_text("defaults: [parent]\ndata: {system_prompt: \u00e9t\u00e9}", encoding)
    config = load_config([f"+recipe={recipe}", "hardware=cpu"])
    assert (config.run.seed, config.data.system_prompt) == (7, "\u00e9t\u00e9")
    monkeypatch.setenv("RLHF_RECIPES", str(tmp_path))
    assert load_config(["+recipe=mine", "hardware=cpu"]) == config


def test_a_recipe_beats_its_parents_presets_and_swaps_their_algorithm(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [gsm8k_ppo]\nalgorithm: dapo\nrun: {steps: 3}\n")
    expected = config_of("+recipe=gsm8k_ppo", "algorithm=dapo", "run.steps=3", "hardware=gpu")
    assert config_of(f"+recipe={tmp_path}/mine.yaml", "hardware=gpu") == expected


def test_a_recipes_reward_and_data_replace_those_of_its_parent(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [gsm8k_ppo]\nreward: {model: a/b}\ndata: {path: c/d}\n"
    )
    config = config_of(f"+recipe={tmp_path}/mine.yaml")
    assert (config.reward.function, config.reward.kwargs, config.data.subset) == (None, {}, None)


def test_home_folders_and_line_breaks_can_be_typed(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = config_of("+recipe=quickstart", "run.dir=~/run", r'rollout.stop=["\n\n",END]')
    assert (config.run.dir, config.rollout.stop) == ("/home/me/run", ["\n\n", "END"])


@pytest.mark.slow
def test_the_saved_config_repeats_the_run(runs):
    first = runs.train("algorithm=dapo", r"data.template={prompt} a, b: ${run.seed} \${y} \\\${z}")
    assert first.samples[0]["prompt"].endswith(r" a, b: 0 ${y} \${z}")
    runs.train(f"+recipe={first.path}/config.yaml").assert_identical(first)


@pytest.mark.slow
def test_the_wheel_carries_every_recipe_and_trains_outside_the_checkout(runs, tmp_path):
    launching.run(["-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"])
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "score.py").write_text(
        "def score(completions):\n    return [len(c) for c in completions]\n"
    )
    arguments, path = runs.arguments("reward.function=score.py:score", "algorithm=grpo")
    program = f"""
import runpy, rlhf
from rlhf.config.loader import load_config
assert rlhf.__file__.startswith({str(tmp_path)!r})
for name in {[file.stem for file in ROOT.glob("recipes/*.yaml")]}:
    load_config(["+recipe=" + name])
runpy.run_module("rlhf.train", run_name="__main__")
"""
    launching.run(["-c", program, *arguments], cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert (path / "report.html").exists()


def test_the_manuals_table_of_keys_is_that_of_the_schema():
    assert write_configuration.PAGE.read_text("utf-8") == write_configuration.page()
