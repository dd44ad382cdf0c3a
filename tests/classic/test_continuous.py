"""Continuous actions: the Gaussian policy's mathematics, its bounds and its runs."""

import copy
import json
import math

import gymnasium
import pytest
import torch

import rlhf
from rlhf import evaluate
from tests.helpers import slow_math
from tests.helpers.choosing import CARTPOLE, PENDULUM, Levers
from tests.helpers.running import (
    Runs,
    experience_from,
    experience_of,
    policy_of,
    record_gradients,
    relative_error,
)

LEVERS = ["env.name=tests.helpers.choosing:Levers", "env.max_turns=3"]
CENTERS = torch.tensor([0, 200, 0, 0], dtype=torch.float64)
SCALES = torch.tensor([0.1, 100, 1, 1], dtype=torch.float64)


@pytest.fixture
def runs(tmp_path, capsys):
    return Runs(PENDULUM, tmp_path, capsys)


def gaussian(policy, state, temperature):
    """Return the means and the deviations of a float64 policy for `Levers`."""
    return CENTERS + SCALES * policy.actor(state), SCALES * policy.log_std.exp() * temperature**0.5


def plain_kl(p, q):
    (p_mean, p_std), (q_mean, q_std) = p, q
    return ((q_std / p_std).log() + (p_std**2 + (p_mean - q_mean) ** 2) / q_std**2 / 2 - 0.5).sum()


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_an_updates_gradient_is_that_of_a_float64_loop(runs, direction):
    options = [
        f"kl.estimator={direction}",
        "kl.placement=loss",
        "kl.coef=0.3",
        "algorithm.entropy_coef=0.05",
        "rollout.temperature=0.5",
        "update.epochs=1",
        "update.minibatches=1",
        "update.microbatch_tokens=25",
        "optim.lr=0.02",
    ]
    with runs.trainer(*LEVERS, *options) as trainer:
        reference = copy.deepcopy(policy_of(trainer)).double().requires_grad_(False)
        trainer.step()
        policy = copy.deepcopy(policy_of(trainer)).double()
        decisions, batch = experience_of(trainer, trainer.source.collect(12).samples)
        recorded = record_gradients(trainer)
        experience = experience_from(trainer, decisions, 0.0)
        trainer.kl.coef = 0.3
        metrics = trainer.updater.update(experience)

    total = 0
    kls = []
    for row, decision in enumerate(decisions):
        state = torch.tensor(decision.situation.state, dtype=torch.float64)
        mean, std = gaussian(policy, state, 0.5)
        z = (torch.tensor(decision.action, dtype=torch.float64) - mean) / std
        logprob = (-(z**2) / 2 - std.log() - math.log(2 * math.pi) / 2).sum()
        assert decision.logprob == pytest.approx(logprob.item(), abs=1e-4)
        pair = [(mean, std), gaussian(reference, state, 0.5)]
        kls.append(plain_kl(*pair) if direction == "reverse" else plain_kl(*pair[::-1]))
        entropy = (std * math.sqrt(2 * math.pi * math.e)).log().sum()
        ratio = (logprob - decision.logprob).exp()
        total += slow_math.clipped(ratio, batch.advantages[row].item(), 0.2, 0.2)
        total += (policy.value_head(state)[0] - batch.returns[row].item()) ** 2 / 2
        total += 0.3 * kls[-1] - 0.05 * entropy
    (total / len(decisions)).backward()
    gradients = {name.partition(".")[2]: gradient for name, gradient in recorded[0].items()}
    for part in ("actor", "log_std", "value_head"):
        expected = {n: w.grad for n, w in policy.named_parameters() if n.startswith(part)}
        assert relative_error({name: gradients[name] for name in expected}, expected) < 1e-4
    assert experience.metrics["kl/ref"] == pytest.approx(sum(kls).item() / len(kls), rel=1e-3)
    assert metrics["policy/logprob_gap"] < 1e-4


def test_samples_are_gaussian_and_only_the_environment_gets_them_clipped(runs):
    with runs.trainer(*LEVERS, "env.steps=200", "rollout.temperature=4") as trainer:
        decisions = trainer.source.collect(0).samples  # `Levers` checks its bounds
    units = (torch.tensor([decision.action for decision in decisions]) - CENTERS) / SCALES
    assert units.mean(0).tolist() == pytest.approx([0] * 4, abs=0.2)
    torch.testing.assert_close(units.T.cov(), 4 * torch.eye(4).double(), rtol=0, atol=0.5)


def test_a_time_limit_bootstraps_from_the_last_observation(runs):
    options = ["env.count=1", "env.steps=4", "algorithm.advantage.whiten=false"]
    with runs.trainer(*LEVERS, *options) as trainer:
        decisions, batch = experience_of(trainer)
        values = policy_of(trainer).value_head(torch.arange(4.0)[:, None])[:, 0].tolist()
    assert [decision.situation.state[0] for decision in decisions] == [0, 1, 2, 0]
    expected = decisions[2].reward + 0.9 * values[3] - values[2]
    assert batch.advantages[2].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_policy_learns_in_the_units_of_its_bounds_and_loads_with_them(runs):
    options = ["run.steps=15", "env.count=20", "update.epochs=4", "algorithm.advantage.gamma=0"]
    run = runs.train(*LEVERS, *options, "optim.lr=1e-2")
    policy = rlhf.load_choice_policy(run.path / "final")
    action = policy.act([1.0])
    assert action[0, 1] == pytest.approx(250, abs=20)
    assert action[1, 0] == pytest.approx(-1, abs=0.3)
    assert run.column("policy/std")[-1] < 0.9 * run.column("policy/std")[0]
    with torch.no_grad():
        policy.actor[-1].bias -= 50
    assert policy.act([1.0]).clip(min=-9).flatten().tolist() == pytest.approx([-0.1, 100, -9, 0])
    assert policy.act([1.0]).shape == Levers().action_space.shape
    with pytest.raises(rlhf.UserError, match="act"):
        policy.probabilities([1.0])
    wider = [*LEVERS, f"model.name={run.path}/final", "env.kwargs.high=400"]
    assert "not for their bounds" in runs.refusal(*wider)


@pytest.mark.slow
def test_an_export_and_a_checkpoint_score_what_the_run_logged(runs, capsys):
    run = runs.train("run.steps=1")
    for model in (run.path / "final", run.checkpoints[-1]):
        assert evaluate.main([*PENDULUM, f"model.name={model}"]) == 0
        scores = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert scores["eval/reward"] == run.column("eval/reward")[-1]
    env = gymnasium.make("Pendulum-v1")
    observation, _ = env.reset(seed=0)
    assert rlhf.load_choice_policy(run.path / "final").act(observation) in env.action_space


@pytest.mark.slow
def test_a_resume_in_the_middle_of_episodes_is_bit_identical(runs):
    options = ["optim.schedule=constant", "eval.every=1", "eval.temperature=1"]
    runs.train(*options, "run.steps=1", name="run")
    runs.train(*options, name="run").assert_identical(runs.train(*options))


@pytest.mark.slow
def test_a_policy_is_refused_for_the_other_kind_of_action(runs):
    continuous = runs.train("run.steps=1", "eval.every=0")
    cartpole = Runs(CARTPOLE, runs.folder / "cartpole", runs._capsys)
    discrete = cartpole.train("run.steps=1", "eval.every=0")
    assert "continuous actions" in runs.refusal(f"model.name={discrete.path}/final")
    assert "continuous actions" in cartpole.refusal(f"model.name={continuous.path}/final")
    runs.refusal(f"model.name={discrete.checkpoints[-1]}")
    cartpole.refusal(f"model.name={continuous.checkpoints[-1]}")


def test_a_box_of_whole_numbers_and_labels_are_refused(runs):
    assert "a Box of floats" in runs.refusal(*LEVERS, "env.kwargs.whole_numbers=true")
    assert "labels can only name choices" in runs.refusal("data.path=builtin:shopping_labels")


def test_a_dry_run_shows_the_bounds(runs):
    assert "any numbers from [-2.] to [2.]" in runs.train("run.dry=true").output
