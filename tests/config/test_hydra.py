"""Recipes and algorithms are config groups, and Hydra's syntax and flags work on them."""

import os

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore

from rlhf import train
from rlhf.config.loader import compose_config, load_config
from rlhf.errors import UserError


def config_of(*overrides):
    return load_config(["hardware=cpu", *overrides])


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def recipe_in(folder, text):
    return f"+recipe={write(folder / 'mine.yaml', text)}"


def printed(capsys, *arguments):
    assert train.main(["hardware=cpu", *arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_override_in_a_defaults_list_swaps_the_algorithm(tmp_path, hardware):
    recipe = recipe_in(tmp_path, "defaults: [gsm8k_dapo, {override /algorithm: rloo}]")
    expected = config_of("+recipe=gsm8k_dapo", "algorithm=rloo", f"hardware={hardware}")
    assert config_of(recipe, f"hardware={hardware}") == expected
    assert config_of(recipe, "algorithm=gspo").algorithm.loss["name"] == "gspo"


def test_a_recipe_tunes_the_algorithm_that_it_overrides_with(tmp_path):
    text = "defaults: [quickstart, {override /algorithm: grpo}, _self_]\nrollout: {samples: 3}"
    config = config_of(recipe_in(tmp_path, text))
    assert (config.algorithm.name, config.rollout.samples) == ("grpo", 3)


@pytest.mark.slow
def test_a_recipe_that_overrides_the_quickstarts_algorithm_trains(runs, tmp_path):
    toy = config_of(*runs.toy)
    run = runs.train(
        recipe_in(tmp_path, "defaults: [quickstart, {override /algorithm: grpo}]"),
        "hardware=cpu",
        f"model.name={toy.model.name}",
        f"data.path={toy.data.path}",
        f"reward.function={toy.reward.function}",
        "data.prompt_column=prompt",
        "~data.answer_column",
        "~reward.unfinished_score",
        "rollout.prompts=2",
        "run.steps=2",
    )
    saved = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (saved["algorithm"]["advantage"]["name"], saved["rollout"]["samples"]) == ("group", 8)
    assert run.column("step") == [0, 1, 2]
    assert min(run.column("policy/grad_norm")) > 0


def test_a_deleted_key_returns_to_its_default():
    config = config_of(
        "+recipe=gsm8k_ppo", "~reward.kwargs.format_credit", "~eval", "~data.subset=main"
    )
    assert (config.reward.kwargs, config.eval.limit, config.data.subset) == ({}, None, None)
    assert config_of("+recipe=quickstart", "run.steps=3", "~run.steps").run.steps == 100
    assert config_of("+recipe=quickstart", "~run.steps", "++run.steps=3").run.steps == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("~optim.lrr", "Did you mean optim.lr?"),
        ("~reward.kwargs.format_credits", "Did you mean reward.kwargs.format_credit?"),
        ("~data.subset=socratic", "another value"),
        ("~algorithm", "algorithm=NAME"),
        ("nonsense={}", "Unknown key nonsense"),
        ("hydra.run.dir=out", "Set run.dir"),
        ("hydra.verbos=true", "hydra.verbos"),
        ("hydra/launcher=nowhere", "basic"),
    ],
)
def test_a_wrong_override_is_named(override, message):
    with pytest.raises(UserError) as refusal:
        config_of("+recipe=gsm8k_ppo", override)
    assert message in str(refusal.value)


@pytest.mark.parametrize("by_flag", [False, True])
def test_groups_come_from_the_search_path_and_the_config_dir(tmp_path, by_flag):
    write(tmp_path / "recipe/team.yaml", "defaults: [quickstart]\nrun: {steps: 3}")
    write(tmp_path / "algorithm/wide.yaml", "defaults: [grpo]\nloss: {clip_high: 0.5}")
    write(tmp_path / "optim/fast.yaml", "lr: 0.25")
    write(
        tmp_path / "experiment/one.yaml",
        "# @package _global_\n"
        "defaults: [{override /recipe: team}, {override /algorithm: wide}]\n"
        "run: {seed: 5}",
    )
    overrides = ["hardware=cpu", "+experiment=one", "+optim=fast"]
    if by_flag:
        config = load_config(overrides, str(tmp_path))
    else:
        config = load_config([*overrides, f"hydra.searchpath=[file://{tmp_path}]"])
    assert (config.run.steps, config.run.seed, config.optim.lr) == (3, 5, 0.25)
    assert (config.algorithm.name, config.rollout.samples) == ("wide", 8)
    assert config.algorithm.loss["clip_high"] == 0.5


def test_hydras_resolvers_work_in_a_value():
    config = config_of("+recipe=gsm8k_grpo", "run.dir=runs/${hydra:runtime.choices.algorithm}")
    assert config.run.dir == "runs/grpo"


@pytest.mark.slow
def test_cfg_job_prints_a_recipe_that_gives_the_same_config(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = printed(capsys, "+recipe=gsm8k_dapo", "--cfg", "job")
    assert yaml.safe_load(text)["reward"]["overlong_buffer"].startswith("${floor_divide")
    assert os.listdir() == []
    assert config_of(recipe_in(tmp_path, text)) == config_of("+recipe=gsm8k_dapo")
    part = ["--cfg", "job", "--resolve", "--package", "reward.overlong_buffer"]
    assert printed(capsys, "+recipe=gsm8k_dapo", *part) == "51\n"


@pytest.mark.slow
def test_hydras_own_settings_and_the_defaults_tree_can_be_seen(capsys):
    settings = yaml.safe_load(printed(capsys, "+recipe=gsm8k_dapo", "--cfg", "hydra"))
    assert settings["hydra"]["runtime"]["choices"]["algorithm"] == "dapo"
    tree = printed(capsys, "+recipe=gsm8k_dapo", "--info", "defaults-tree")
    assert "algorithm: dapo" in tree
    assert "recipe/gsm8k_ppo" in tree


@pytest.mark.filterwarnings("ignore:\\s*version_base")
def test_a_calling_hydra_application_keeps_its_configs_and_its_version():
    ConfigStore.instance().store(name="callers", node={"width": 3})
    with hydra.initialize(version_base="1.2", config_path=None):
        assert config_of("+recipe=quickstart").run.steps == 8
        assert hydra.compose("callers") == {"width": 3}
        assert str(hydra.version.getbase()) == "1.2"


@pytest.mark.parametrize(
    ("text", "stop"), [("[No, 010, 1.10]", ["No", "010", "1.10"]), ("END", ["END"])]
)
def test_text_is_taken_as_typed_in_a_file_and_on_the_command_line(tmp_path, text, stop):
    recipe = recipe_in(tmp_path, f"defaults: [quickstart]\nrollout:\n  stop: {text}")
    assert config_of(recipe).rollout.stop == stop
    assert config_of("+recipe=quickstart", f"rollout.stop={text}").rollout.stop == stop


def test_text_stays_text_in_presets_and_named_entries(tmp_path):
    text = """
defaults: [quickstart]
presets: {cpu: {data: {subset: 1.10}}}
reward: {terms: {kind: {model: a/b, label: Yes, weight: 2}}}
"""
    config = config_of(recipe_in(tmp_path, text))
    assert config.data.subset == "1.10"
    assert config.reward.terms == {"kind": {"model": "a/b", "label": "Yes", "weight": 2}}


@pytest.mark.parametrize("heading", ["optim:", "model: {lora: }", "presets: {gpu: }", "algorithm:"])
def test_a_heading_with_nothing_under_it_changes_nothing(tmp_path, heading):
    recipe = recipe_in(tmp_path, f"defaults: [quickstart]\n{heading}\n")
    assert config_of(recipe) == config_of("+recipe=quickstart")


def test_an_empty_mapping_clears_a_section_of_named_keys(tmp_path):
    assert config_of("+recipe=gsm8k_ppo", "reward.kwargs={}").reward.kwargs == {}
    refilled = config_of("+recipe=gsm8k_ppo", "reward.kwargs={}", "reward.kwargs.a=1")
    assert refilled.reward.kwargs == {"a": 1}
    recipe = recipe_in(tmp_path, "defaults: [gsm8k_ppo]\nreward: {kwargs: {}}")
    assert config_of(recipe).reward.kwargs == {}
    values = {"recipe": "gsm8k_ppo", "hardware": "cpu", "reward": {"kwargs": {}}}
    assert compose_config(values).reward.kwargs == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nonsense: {}", "Unknown key nonsense"),
        ("optm:", "Did you mean optim?"),
        ("defaults: [mine]", "inherits from itself"),
        ("defaults: [quickstrat]", "Did you mean quickstart?"),
        ("defaults: [quickstart, {override /algorithm: gpro}]", "Unknown algorithm gpro"),
        ("defaults: [{a: 1, b: 2}]", "Too many keys"),
        ("run: [", "not valid YAML"),
        ("- run", "not a list"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    with pytest.raises(UserError) as refusal:
        config_of(recipe_in(tmp_path, text))
    assert message in str(refusal.value)
