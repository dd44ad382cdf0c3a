"""`optim.lr=auto`, and the KL controller that needs no horizon."""

import math
import random
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

import rlhf
from rlhf.algorithms import Advantage, GroupRelative
from rlhf.config.loader import load_config
from rlhf.config.schema import OptimConfig
from rlhf.core.experience import Scores
from rlhf.core.kl import KLControl
from rlhf.core.optimizer import Optimizer, ParameterGroup
from rlhf.core.rate import AutoRate
from rlhf.errors import UserError
from tests.helpers import tiny

AUTO = ["optim.lr=auto", "eval.every=0", "checkpoint.every=0"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rate")
    return tiny.save_model(folder / "model"), tiny.write_rows(folder / "a.jsonl", tiny.toy_rows())


def updates(files, rewards, loading=None, advantage=None, **options):
    """Take a step on each reward function, and return the updater and each step's metrics."""
    policy = rlhf.Policy.load(files[0], rlhf.World(), **loading or {})
    generator = rlhf.Generator(policy, max_new_tokens=6)
    updater = rlhf.Updater(policy, **options)
    batches = rlhf.Prompts.load(files[1], policy).batches(size=4, steps=len(rewards))
    metrics = []
    for reward, batch in zip(rewards, batches, strict=True):
        rollout = rlhf.collect(generator, rlhf.Reward(reward), batch, samples=4)
        experience = rlhf.make_experience(rollout, policy, None, advantage or GroupRelative())
        metrics.append(updater.update(experience))
    return updater, metrics


def flat(completions):
    return [0.7] * len(completions)


def controlled(scores, steps, sensitivity=1e6, floor=0.0):
    """Run the controller against a policy whose move is `sensitivity` times the rate's square."""
    rate, taken, history = AutoRate(), [], []
    probe = SimpleNamespace(rounding=floor, length=1)
    probe.move = lambda: floor + sensitivity * (taken or [0])[-1] ** 2
    for score in scores:
        rate.weigh(score, 0.01)
        rate.plan(entropy=50, steps=steps, kl_target=None)
        if rate.unit is None:
            rate.calibrate(taken.append, probe, updates=1)
        history.append(sensitivity * rate.lr**2)
        rate.observe(floor + history[-1], 1, rate.lr, has_signal=True)
    return history, [sensitivity * tried**2 for tried in taken]


@pytest.mark.parametrize("name", ["adamw", "muon", "adamw_8bit"])
def test_a_retaken_step_is_the_first_step_at_that_rate_and_leaves_the_critic_alone(name):
    if name == "adamw_8bit":
        pytest.importorskip("bitsandbytes")

    def weights_after(lr, *retakes):
        torch.manual_seed(0)
        weights = {role: torch.nn.Parameter(torch.randn(64, 64)) for role in ("policy", "critic")}
        groups = {
            role: ParameterGroup({"layers.0.w": weight}, lr if role == "policy" else 0.1)
            for role, weight in weights.items()
        }
        optimizer = Optimizer(groups, OptimConfig(name=name), 2)
        for rates in (retakes, ()):
            for weight in weights.values():
                weight.grad = torch.randn_like(weight)
            optimizer.step(keep_gradients=bool(rates))
            for rate in rates:
                optimizer.retake(rate)
            optimizer.schedule(2, peak=0.02)
        return weights

    torch.testing.assert_close(weights_after(1e-8, 1e-3, 0.05, 0.01), weights_after(0.01))


@pytest.mark.parametrize(
    ("loading", "optim"),
    [
        ({}, {}),
        ({"lora": {"rank": 1}}, {}),
        ({"lora": {"rank": 8, "alpha": 512}}, {}),
        ({}, {"name": "muon"}),
        ({"precision": "bf16"}, {}),
        ({}, {"warmup_steps": 4}),
    ],
    ids=str,
)
def test_the_very_first_update_moves_as_far_as_planned(files, loading, optim):
    updater, (metrics,) = updates(files, [tiny.varied], loading, optim=optim)
    planned = updater.rate.target / optim.get("warmup_steps", 1) ** 2
    assert planned / 2 < metrics["policy/move"] < planned * 2


def test_the_rate_does_not_depend_on_microbatches(files):
    rewards = [tiny.varied] * 3
    runs = [updates(files, rewards, {"microbatch_tokens": size})[1] for size in (16, 1024)]
    small, large = ([step["policy/lr"] for step in metrics] for metrics in runs)
    assert small == pytest.approx(large, rel=1e-3)


def test_a_flat_reward_never_raises_the_rate(files):
    rewards = [flat, flat, tiny.varied, flat, flat, flat]
    _, metrics = updates(files, rewards, entropy_coef=0.01)
    assert max(step["policy/move"] for step in metrics[:2]) < 1e-9
    assert metrics[2]["policy/move"] > 1e-3
    units = [step["policy/lr"] for step in metrics[2:]]
    assert max(units) < 1.1 * units[0]  # The entropy, and so the target, differs a little.


def test_an_advantage_that_ignores_the_reward_has_a_signal(files):
    class EvenTokens(Advantage):
        def __call__(self, batch):
            return (0.5 - batch.tokens % 2) * batch.mask

    _, [metrics] = updates(files, [flat], advantage=EvenTokens())
    assert metrics["policy/lr"] > 1e-5


def test_a_measurement_that_is_no_number_changes_no_controller():
    rate, control = AutoRate(unit=1e-3, first_unit=1e-3), KLControl(scale=1, level=2)
    rate.observe(math.nan, 1, 1e-3, has_signal=True)
    assert rate.unit == 1e-3
    assert control.next_coef(0.1, math.nan, 2, 1) == 0.1
    assert control == KLControl(scale=1, level=2)


def test_a_given_rate_is_used_as_it_is(files):
    _, metrics = updates(files, [tiny.varied] * 5, lr=3e-4)
    assert [step["policy/lr"] for step in metrics] == [3e-4] * 5
    assert ["policy/move" in step for step in metrics] == [False] * 4 + [True]


@pytest.mark.parametrize("sensitivity", [1e1, 1e6, 1e12])
def test_no_trial_of_the_first_step_jolts_a_model_of_any_size(sensitivity):
    (move,), trials = controlled([0.0], 20, sensitivity)
    assert move == pytest.approx(0.03 * 60 / 1.1**2)
    assert max(trials) < 1.01 * move
    assert len(trials) <= 6


def test_moves_shrink_on_noise_and_stay_while_the_reward_rises():
    noise = random.Random(0)
    on_noise, _ = controlled([noise.gauss(0, 0.1) for _ in range(300)], 300)
    rising, _ = controlled([noise.gauss(step / 30, 0.1) for step in range(300)], 300)
    assert on_noise[-1] < on_noise[0] / 3
    assert rising[-1] > rising[0] * 0.75


def test_a_longer_run_gathers_less_noise_and_can_go_further():
    short, long = (controlled([0.0] * steps, steps)[0] for steps in (20, 500))
    assert sum(long) < sum(short) / 3
    assert sum(map(math.sqrt, long)) > sum(map(math.sqrt, short))


def test_rounding_that_hides_the_moves_does_not_drive_the_rate_to_zero():
    exact, _ = controlled([0.0] * 50, 500)
    rounded, _ = controlled([0.0] * 50, 500, floor=0.3)
    assert rounded[0] == pytest.approx(exact[0])
    assert exact[-1] <= rounded[-1] <= 9.01 * exact[-1]


def test_a_policy_that_no_longer_moves_does_not_run_the_rate_away():
    rate = AutoRate(unit=1e-4, first_unit=1e-4, target=1.0)
    for _ in range(100):
        rate.observe(0.0, 10, rate.lr, has_signal=True)
    assert rate.lr == pytest.approx(1e-3)
    rate.observe(1e3, 10, rate.lr, has_signal=True)
    assert rate.lr == pytest.approx(3e-4)


def test_scores_that_differ_only_between_groups_have_no_spread():
    scores = torch.tensor([0.1, 0.1, 0.1, 0.7, 0.7, 0.7])
    assert Scores.of(scores, torch.tensor([4, 4, 4, 9, 9, 9])) == pytest.approx((0.4, 0.09, 0))
    assert Scores.of(scores, torch.arange(6)).spread == pytest.approx(0.3)
    assert Scores.of(scores[:1], torch.arange(1)).spread is None


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 8])
def test_default_keys_learn(runs, rank):
    task = ["reward.function=tests.helpers.tiny:share_of_a", "rollout.max_new_tokens=4"]
    run = runs.train(*AUTO, *task, "run.steps=20", "rollout.prompts=32", f"model.lora.rank={rank}")
    rewards = run.column("reward/mean")
    assert rewards[0] < 0.2 < 0.5 < fmean(rewards[-3:])
    assert "hardly moved" not in run.output


@pytest.mark.slow
def test_a_resume_keeps_the_rate_and_the_kl_controller_exactly(runs):
    keys = ["optim.lr=auto", "kl.target=0.5", "update.minibatches=2", "eval.every=0"]
    straight = runs.train(*keys, "run.steps=5")
    runs.train(*keys, name="stopped")
    runs.train(*keys, "run.steps=5", name="stopped").assert_identical(straight)
    assert len(set(straight.column("kl/coef"))) == 5


@pytest.mark.slow
def test_lora_learns_about_as_much_as_all_weights_in_sft(runs, toy):
    def gain(rank):
        keys = [tiny.stage_of(toy, "sft"), *AUTO, "run.steps=8", f"model.lora.rank={rank}"]
        losses = runs.train(*keys, "supervised.batch_size=32").column("train/loss")
        return losses[0] - losses[-1]

    assert gain(16) > gain(0) / 3 > 0


def test_the_rate_is_a_number_or_auto(toy):
    for written, value in [("auto", "auto"), ("0", 0.0), ("1e-4", 1e-4), ("'2e-4'", 2e-4)]:
        assert load_config([*toy, f"optim.lr={written}"]).optim.lr == value
    for written in ("fast", "-1", "nan", "true"):
        with pytest.raises(UserError, match=r"optim\.lr"):
            load_config([*toy, f"optim.lr={written}"])


@pytest.mark.parametrize("start", [1e-6, 1e-3, 1.0, 1e3])
@pytest.mark.parametrize(("spread", "needed"), [(0.4, 0.2), (0.4, 0.02), (40, 100)])
def test_the_kl_reaches_its_target_from_any_coefficient(start, spread, needed):
    """The KL rests at 2 under the coefficient `needed`, and goes a fifth of the way each step."""
    control, coef, kls = KLControl(), start, [0.0]
    for _ in range(60):
        used, coef = coef, control.next_coef(coef, kls[-1], 2.0, spread)
        kls.append(kls[-1] + (min(2 * (needed / used) ** 2, 6) - kls[-1]) / 5)
    assert kls[-10:] == pytest.approx([2] * 10, rel=0.25)


def test_moves_shorten_once_the_kl_has_reached_its_target():
    rate, moves = AutoRate(), []
    for kl in (0, 1.9, 2, 9, 1, -1):
        rate.plan(entropy=100, steps=20, kl_target=2, kl=kl)
        moves.append(rate.target)
    assert moves == pytest.approx([0.6, 0.6, 0.0375, 0.0375, 0.15, 0.6])


@pytest.mark.slow
@pytest.mark.parametrize("coef", [0.001, 1])
def test_a_run_ends_near_its_kl_target(runs, coef):
    task = ["reward.function=tests.helpers.tiny:share_of_a", "rollout.max_new_tokens=4"]
    sizes = ["run.steps=45", "rollout.prompts=48"]
    run = runs.train(*AUTO, *task, *sizes, "kl.target=1", f"kl.coef={coef}")
    # The KL swings about its target with a period of some ten steps.
    assert fmean(run.column("kl/ref")[-20:]) == pytest.approx(1, rel=0.25)
