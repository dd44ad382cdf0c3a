"""Choice policies: their mathematics, their environments and their runs."""

import math

import pytest
import torch
from transformers import AutoModel

import rlhf
from rlhf import evaluate
from rlhf.algorithms import aggregation_weights, exact_entropy, exact_kl, vector_gae
from rlhf.classic.evaluator import calibration_error
from tests.helpers import choosing
from tests.helpers.choosing import CARTPOLE
from tests.helpers.running import (
    Runs,
    experience_from,
    experience_of,
    policy_of,
    record_gradients,
    relative_error,
)

COUNTER = [*CARTPOLE, "env.name=tests.helpers.choosing:Counter", "env.count=2", "env.steps=7"]


@pytest.fixture
def runs(tmp_path, capsys):
    return Runs([], tmp_path, capsys)


@pytest.fixture(scope="module")
def shopping(tmp_path_factory):
    return choosing.shopping(tmp_path_factory.mktemp("encoder"))


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 1, [7.56, 8, 1.6]), (1, 0, [1.08, -1, 1.6]), (1, 1, [1.08, -1, 1.6])],
)
def test_vector_gae_tells_termination_from_truncation(terminated, truncated, expected):
    columns = [1, 1, 1], [1.0, 2, 3], [2.0, 10, 4], [0, terminated, 0], [0, truncated, 0]
    advantages, returns = vector_gae(
        *(torch.tensor(column)[:, None] for column in columns), gamma=0.9, lam=0.8
    )
    assert advantages[:, 0].tolist() == pytest.approx(expected)
    assert (returns - advantages)[:, 0].tolist() == pytest.approx([1, 2, 3])


def test_a_time_limit_is_no_termination_and_integer_rewards_are_not_rounded():
    one, ten = torch.ones(1, 1, dtype=torch.long), torch.full((1, 1), 10.0)
    assert vector_gae(one, ten, ten, 0 * one, one, gamma=0.99, lam=1)[0].item() == pytest.approx(
        0.9, abs=1e-5
    )


@pytest.mark.parametrize(("direction", "expected"), [("reverse", 0.3681), ("forward", 0.5108)])
def test_exact_kl_has_a_direction_and_a_finite_gradient_beside_invalid_choices(direction, expected):
    logits = torch.tensor([0.9, 0.1, 0.3]).log().requires_grad_()
    logprobs = logits.masked_fill(torch.tensor([False, False, True]), -torch.inf).log_softmax(0)
    kl, entropy = (
        exact_kl(logprobs, torch.tensor([0.5, 0.5, 0]).log(), direction),
        exact_entropy(logprobs),
    )
    assert kl.item() == pytest.approx(expected, abs=1e-4)
    assert entropy.item() == pytest.approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.1))
    (kl + entropy).backward()
    assert logits.grad.isfinite().all()


def test_each_episode_weighs_the_same_and_an_empty_slot_is_harmless():
    weights = aggregation_weights(
        torch.tensor([[1], [1], [1], [0]]), "masked_mean_ratio", 9, torch.tensor([1, 2, 2, 0]) / 4
    )
    assert weights[:, 0].tolist() == [1, 0.5, 0.5, 0]


def test_calibration_error():
    found = calibration_error(
        torch.tensor([0.95, 1.0, 0.55, 0.55]), torch.tensor([True, False, True, True])
    )
    assert found == pytest.approx((0.95 + 0.9) / 4)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_rollout_has_no_reset_step_and_bootstraps_from_the_true_successor(runs, end):
    with runs.trainer(
        *COUNTER, f"env.kwargs.end={end}", "algorithm.advantage.whiten=false"
    ) as trainer:
        rollout = trainer.source.collect(0)
        _, batch = experience_of(trainer, samples=rollout.samples)
        value = policy_of(trainer).value_head(torch.arange(4.0)[:, None])[:, 0].tolist()
    states = [0, 1, 2, 0, 1, 2, 0]
    assert [decision.situation.state[0] for decision in rollout.samples[::2]] == states
    assert [decision.episode_length for decision in rollout.samples[::2]] == [3] * 7
    assert [episode.reward for episode in rollout.episodes] == [3] * 4
    expected, running = [], 0
    for state in reversed(states):
        successor = 0 if (state, end) == (2, "terminated") else value[state + 1]
        running = 1 + 0.98 * successor - value[state] + (0 if state == 2 else 0.98 * 0.8 * running)
        expected.insert(0, running)
    assert batch.advantages[::2, 0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_an_updates_gradient_is_that_of_a_plain_loop(runs, shopping, direction):
    options = [
        f"kl.estimator={direction}",
        "update.minibatches=1",
        "critic.warmup_steps=0",
        "critic.train_trunk=true",
    ]
    with runs.trainer(
        *shopping, *options, "update.microbatch_tokens=150", "critic.huber_delta=0.1"
    ) as trainer:
        trainer.step()
        policy = policy_of(trainer)
        decisions, batch = experience_of(trainer, trainer.source.collect(4).samples)
        start = rlhf.load_choice_policy(trainer.checkpoints.path / "start/final")

        def first_token(*texts):
            return policy.encoder(
                **policy.tokenizer(*texts, return_tensors="pt")
            ).last_hidden_state[:, 0]

        total = 0
        for decision, advantage, target in zip(
            decisions, batch.advantages, batch.returns, strict=True
        ):
            seen = decision.situation
            valid = [choice for choice, ok in zip(seen.choices, seen.valid, strict=True) if ok]
            p = torch.cat(
                [policy.score_head(first_token(seen.text, choice)) for choice in valid]
            ).softmax(0)
            q = torch.tensor(start.probabilities(seen.state, valid, seen.question))
            kl = (p * (p / q).log() if direction == "reverse" else q * (q / p).log()).sum()
            value = torch.nn.functional.huber_loss(
                policy.value_head(first_token(seen.text)), target, delta=0.1
            )
            loss = (
                -advantage * p[sum(seen.valid[: decision.action])].log()
                + 0.2 * kl
                + 0.01 * (p * p.log()).sum()
            )
            total = total + (loss + value) * 3 / decision.episode_length / len(decisions)
        total.sum().backward()
        named = {
            k.removeprefix("weight/"): w
            for k, w in trainer.optimizer.tensors()
            if k.startswith("weight/")
        }
        expected = {name: weight.grad.clone() for name, weight in named.items()}
        trainer.optimizer.discard_gradients()
        recorded = record_gradients(trainer)
        experience = experience_from(trainer, decisions, 0.0)
        trainer.kl.coef = 0.2
        trainer.updater.update(experience)
    assert relative_error(recorded[0], expected) < 1e-4


@pytest.mark.slow
def test_the_result_is_a_distribution_that_ignores_order_and_padding(runs, shopping, capsys):
    run = runs.train(*shopping)
    assert max(run.column("policy/logprob_gap")) < 1e-5
    assert run.column("kl/ref")[:2] == pytest.approx(
        [0, 0], abs=1e-6
    )  # the first step warms the critic up
    assert {"eval/success", "eval/calibration_error", "eval/reward"} < set(run.metrics[0])
    policy, choices = (
        rlhf.load_choice_policy(run.path / "final"),
        ["fresh cod", "some rotten plums", "roses"],
    )
    found = policy.probabilities("Get fish.", choices)
    assert sum(found) == pytest.approx(1)
    assert max(found) - min(found) > 1e-4
    assert policy.probabilities("Get fish.", choices[::-1]) == pytest.approx(found[::-1], abs=1e-6)
    padded = policy.probabilities("Get fish.", ["cod " * 30, *choices], mask=[0, 1, 1, 1])
    assert padded == pytest.approx([0, *found], abs=1e-6)
    longer = policy.probabilities("Get fish.", [*choices, "cod " * 30])
    assert longer[0] / longer[1] == pytest.approx(found[0] / found[1], rel=1e-5)
    assert (
        AutoModel.from_pretrained(run.path / "final").state_dict().keys()
        == policy.encoder.state_dict().keys()
    )
    assert evaluate.main([*shopping, f"model.name={run.path}/final"]) == 0
    assert f'"eval/loss": {run.metrics[-1]["eval/loss"]}' in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("task", ["cartpole", "shopping"])
def test_a_resume_in_the_middle_of_episodes_is_bit_identical(runs, shopping, task):
    options = [
        *(CARTPOLE if task == "cartpole" else shopping),
        "optim.schedule=constant",
        "eval.every=1",
    ]
    runs.train(*options, "run.steps=1", name="run")
    runs.train(*options, name="run").assert_identical(runs.train(*options))


@pytest.mark.slow
def test_a_resume_keeps_its_anchor(runs, shopping):
    runs.train(*shopping, "run.steps=1", name="run")
    assert "supervised.start_epochs was 0.04" in runs.refusal(
        *shopping, "supervised.start_epochs=0", name="run"
    )


@pytest.mark.slow
def test_cartpole_is_learnt(runs):
    run = runs.train(
        "+recipe=cartpole_ppo",
        "run.steps=30",
        "optim.schedule=constant",
        "eval.limit=3",
        "env.max_turns=150",
    )
    assert run.column("reward/mean")[-1] > 2 * run.column("reward/mean")[0]
    assert run.column("eval/reward")[-1] > 100
    assert sum(
        rlhf.load_choice_policy(run.path / "final").probabilities([0, 0, 0.1, 0])
    ) == pytest.approx(1)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ("mask", "no valid choice"),
        ("observation", "not finite"),
        ("reward", "reward is nan"),
        ("raises", "KeyError"),
    ],
)
def test_a_faulty_environment_is_named_with_its_step(runs, end, words):
    output = runs.refusal(*COUNTER, f"env.kwargs.end={end}")
    assert "tests.helpers.choosing:Counter, episode 0, step 3" in output
    assert words in output


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("env.name=CartPol-v1", "CartPole"),
        ("env.name=builtin:shopping", "Name an encoder"),
        ("algorithm=reinforce_pp", "needs ppo"),
        ("kl.coef=0.1", "kl.estimator=reverse or forward"),
        ("rollout.samples=4", "does not apply"),
        ("model.lora.rank=2", "does not apply"),
    ],
)
def test_what_cannot_work_is_refused(runs, override, words):
    assert words in runs.refusal(*CARTPOLE, override)


@pytest.mark.slow
def test_labels_are_read_from_a_spreadsheet_and_a_bad_one_is_placed(runs, shopping, tmp_path):
    rows = (
        "State,Choices,Label\n"
        + 'Get fish.,"[""cod"", ""roses""]",cod\nGet fish.,"[""roses"", ""cod""]",1\n' * 5
    )
    (tmp_path / "labels.csv").write_text(rows)
    options = [
        *shopping,
        "stage=sft",
        f"data.path={tmp_path}/labels.csv",
        "supervised.epochs=20",
        "optim.lr=1e-2",
    ]
    assert runs.train(*options).column("eval/loss")[-1] < 0.2
    (tmp_path / "labels.csv").write_text(rows + 'Get fish.,"[""cod""]",4\n')
    assert "line 12: the label '4'" in runs.refusal(*options)
