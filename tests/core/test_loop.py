"""A loop that is written by hand from the public parts."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.algorithms import APO, GAE, REBEL, Clip, GreedyBaseline, GroupRelative
from tests.helpers import launching, tiny
from tests.helpers.running import ROOT, Run

EXAMPLE = (ROOT / "scripts/examples/ppo_loop.py").read_text()
EQUAL_RECIPE = {
    "hardware": "cpu",
    "run": {"steps": 3},
    "rollout": {"prompts": 4, "samples": 2, "max_new_tokens": 32},
    "kl": {"coef": 0.05, "target": 6.0},
    "optim": {"lr": 1e-5},
    "update": {"epochs": 2, "minibatches": 2},
    "eval": {"every": 0},
}


def brevity(completions):
    return [-len(text) / 100 for text in completions]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return tiny.save_model(folder / "model"), tiny.write_rows(folder / "a.jsonl", tiny.toy_rows())


def example_on(files, steps=3, size=4):
    """The example as it is written, with a tiny model and rows."""
    code = EXAMPLE.replace("distilbert/distilgpt2", files[0])
    code = code.replace("builtin:review_openings", files[1])
    return re.sub(r"size=\d+, steps=\d+", f"size={size}, steps={steps}", code)


@pytest.fixture(scope="module")
def recipes_weights(files, tmp_path_factory):
    keys = {"run.dir": tmp_path_factory.mktemp("recipe")}
    result = rlhf.fit(EQUAL_RECIPE, keys, model=files[0], dataset=files[1], reward=brevity)
    weights = load_file(result.path / "final/model.safetensors")
    start = load_file(f"{files[0]}/model.safetensors")
    assert max((weights[name] - start[name]).abs().max() for name in weights) > 5e-5
    return weights


def test_the_example_is_short():
    assert len(EXAMPLE.splitlines()) <= 30


def test_the_example_ends_with_the_recipes_weights(files, recipes_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example_on(files), {})
    found = load_file("final/model.safetensors")
    torch.testing.assert_close(found, recipes_weights, rtol=0, atol=0)


@pytest.mark.slow
def test_the_example_ends_with_those_weights_on_two_ranks(files, recipes_weights, tmp_path):
    code = example_on(files)
    sharded = code.replace("reference=True", "reference=True, parallel='fsdp2'")
    check = "import sys\nassert not {'hydra', 'omegaconf'} & set(sys.modules)\n"
    (tmp_path / "loop.py").write_text(code + sharded.replace('"final"', '"sharded"') + check)
    launching.run([*launching.torchrun(2), "loop.py"], cwd=tmp_path)
    for folder in ("final", "sharded"):
        found = load_file(tmp_path / folder / "model.safetensors")
        torch.testing.assert_close(found, recipes_weights, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_the_example_learns(files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example_on(files, steps=10, size=16).replace("lr=1e-5", "lr=1e-3"), {})
    rewards = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()[:10]]
    assert sum(rewards[-2:]) > 0.6 * sum(rewards[:2])  # they are negative


class Parts:
    def __init__(self, files, reward=tiny.varied, evaluate=False, **options):
        options = {"value_head": True, "reference": True} | options
        self.policy = rlhf.Policy.load(files[0], rlhf.World("cpu"), **options)
        self.prompts = rlhf.Prompts.load(files[1], self.policy, evaluate=evaluate)
        self.generator = rlhf.Generator(self.policy, max_new_tokens=6)
        self.reward = rlhf.Reward(reward)
        self.kl = rlhf.KL(0.05)

    def rollout(self, samples=1, **options):
        batch = next(self.prompts.batches(4, 1))
        return rlhf.collect(self.generator, self.reward, batch, samples, **options)

    def experience(self, advantage=None, rollout=None):
        policy = self.policy
        rollout = rollout or self.rollout()
        return rlhf.make_experience(rollout, policy, policy.reference, advantage, self.kl)

    def updater(self, loss=None, **options):
        return rlhf.Updater(self.policy, loss, self.kl, **{"lr": 1e-3} | options)


def twice(parts):
    updater, experience = parts.updater(), parts.experience()
    updater.update(experience)
    updater.update(experience)


NO_CRITIC = {"value_head": False}


def raise_the_coefficient(parts):
    kl = rlhf.KL(0.0)
    kl.coef = 0.1
    rlhf.make_experience(parts.rollout(), parts.policy, None, GAE(), kl)


MISFITS = {
    "KL penalty needs a reference": ({}, raise_the_coefficient),
    "needs a critic": (NO_CRITIC, lambda p: p.experience(GAE())),
    "no use for a critic": ({}, lambda p: p.experience(GroupRelative(), p.rollout(2))),
    "has no critic.lr": ({}, lambda p: p.updater(critic={"lr": 1e-4})),
    "sets the critic's targets": ({}, lambda p: p.experience(GAE(critic_lam=0.5))),
    "critic_trains_trunk needs": ({"critic_trains_trunk": True}, lambda p: p),
    "samples of 2 or more": (NO_CRITIC, lambda p: p.experience(GroupRelative())),
    "REBEL compares": ({}, lambda p: p.updater(REBEL()).update(p.experience())),
    "needs a baseline": (NO_CRITIC, lambda p: p.experience(GreedyBaseline())),
    "penalty needs a reference": ({"reference": False}, lambda p: p.experience()),
    "temperature of its own": ({}, lambda p: p.experience(rollout=p.rollout(temperature=0.5))),
    "same KL object": ({}, lambda p: rlhf.Updater(p.policy, Clip()).update(p.experience())),
    "count that twice": ({}, lambda p: p.updater(APO())),
    "has been updated since": ({}, twice),
    "Give the Updater steps": (
        {},
        lambda p: p.updater(optim={"schedule": "linear"}).update(p.experience()),
    ),
    "epochs must be at least 1": ({}, lambda p: p.updater(epochs=0)),
    "give it to Policy.load": ({}, lambda p: rlhf.Generator(p.policy, temperature=0.7)),
    "Unknown option topp": ({}, lambda p: rlhf.Generator(p.policy, topp=0.7)),
    "anchors nothing": ({}, lambda p: rlhf.KL(placement="loss", estimator="k1")),
    "Unknown option train_trunk": ({}, lambda p: p.updater(critic={"train_trunk": True})),
    "Unknown option loss": ({}, lambda p: p.updater(algorithm={"loss": {"name": "cispo"}})),
    "takes no controller": ({}, lambda p: rlhf.KL(controller="mine.py:Fading")),
    "already holds something": ({}, lambda p: p.policy.save(p.policy.files.source.name)),
}


@pytest.mark.parametrize("words", MISFITS)
def test_parts_that_would_be_silently_wrong_are_refused(files, words):
    options, misuse = MISFITS[words]
    with pytest.raises(rlhf.UserError, match=words):
        misuse(Parts(files, **options))


def test_a_rollout_that_an_update_has_overtaken_is_corrected(files):
    parts = Parts(files)
    updater, early = parts.updater(lr=1e-2), parts.rollout()
    assert "policy/capped_fraction" not in updater.update(parts.experience())
    metrics = updater.update(parts.experience(rollout=early))
    assert metrics["policy/logprob_gap"] > 0.01
    assert "policy/capped_fraction" in metrics


@pytest.mark.parametrize("trains_trunk", [False, True])
def test_a_trained_head_moves_the_policy_only_if_asked(files, trains_trunk):
    parts = Parts(files, value_head="gradient", critic_trains_trunk=trains_trunk)
    parts.policy.actor.module.value_head.weight.data.fill_(0.1)
    experience = parts.experience()
    experience.batch["advantages"].zero_()
    assert (parts.updater().update(experience)["policy/grad_norm"] > 0) == trains_trunk


def test_prompts_may_be_rows_in_memory(files):
    policy = Parts(files).policy
    prompts = rlhf.Prompts.load([{"q": "a b", "n": 1}], policy, prompt_column="q")
    assert (prompts.rows[0].text, prompts.rows[0].columns["n"]) == ("a b", 1)


@pytest.mark.slow
def test_a_trainer_of_parts_takes_held_out_judges(files, tmp_path):
    parts = Parts(files, evaluate=True)
    arguments = (parts.prompts, parts.generator, parts.reward, GAE(), parts.updater())
    judges = {"seven": rlhf.Reward(lambda completions: [7] * len(completions))}
    rlhf.Trainer(*arguments, tmp_path / "run", steps=1, size=4, judges=judges).run()
    assert Run(tmp_path / "run").column("eval/seven") == [7, 7]


@pytest.mark.slow
def test_a_trainer_of_parts_logs_resumes_and_equals_the_recipe(files, tmp_path):
    def train(steps):
        parts = Parts(files, evaluate=True)
        arguments = (parts.prompts, parts.generator, parts.reward, GAE(), parts.updater())
        settings = {"eval.every": 1}
        rlhf.Trainer(*arguments, tmp_path / "parts", steps=steps, size=4, settings=settings).run()

    train(2)
    train(3)
    keys = {"run.steps": 3, "run.dir": tmp_path / "recipe", "eval.every": 1, "hardware": "cpu"}
    keys |= {"rollout.prompts": 4, "rollout.max_new_tokens": 6, "kl.coef": 0.05, "optim.lr": 1e-3}
    rlhf.fit(None, keys, model=files[0], dataset=files[1], reward=tiny.varied)
    Run(tmp_path / "parts").assert_identical(Run(tmp_path / "recipe"))
    state = json.loads((Run(tmp_path / "parts").checkpoints[-1] / "state.json").read_text())
    assert state["state"]["config"]["algorithm"]["advantage"]["name"] == "gae"
