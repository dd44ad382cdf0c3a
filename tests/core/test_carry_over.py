"""Responses that go on under later weights: their tokens, their gradient, and a resume."""

import copy
import random
import sys
from collections import Counter
from itertools import chain
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

import rlhf
from rlhf.config.schema import RolloutConfig
from rlhf.core.carry_over import Backlog
from rlhf.errors import UserError
from tests.helpers import slow_math, tiny
from tests.helpers.fake_engine import fake_package
from tests.helpers.running import provided, record_gradients, relative_error
from tests.helpers.thread_world import on_ranks

# Stop strings give the toy's responses a mean of about five tokens, and a long tail.
CARRY = ["rollout.carry_over=true", "rollout.max_new_tokens=24", "rollout.stop=[b,c]"]
CARRY += ["eval.every=0", "optim.lr=5e-3"]
GRPO = ["algorithm=grpo", "rollout.prompts=3", "rollout.samples=3"]


def load(folder, family="llama"):
    policy = rlhf.Policy.load(tiny.save_model(folder, family), rlhf.World(), temperature=3.0)
    return policy, rlhf.Prompts.load(tiny.toy_rows(), policy)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return load(tmp_path_factory.mktemp("model"))


def trained_groups(run):
    return Counter(sample["group"] for sample in run.samples if sample["split"] == "train")


@pytest.mark.parametrize("family", ["llama", "bloom", "mamba"])
def test_under_the_same_weights_a_carried_response_is_the_uninterrupted_one(tmp_path, family):
    policy, prompts = load(tmp_path, family)
    options = {"max_new_tokens": 20, "stop": ["b", "c"], "top_k": 14}
    carrying = rlhf.Generator(policy, carry_over=True, **options)
    reward = rlhf.Reward(tiny.varied)
    rollouts = [rlhf.collect(carrying, reward, batch, 2) for batch in prompts.batches(4, 4)]
    assert any(rollout.metrics["rollout/carried_tokens"] for rollout in rollouts[:-1])
    groups = [group for rollout in rollouts for group in rollout.groups]
    expected = rlhf.collect(rlhf.Generator(policy, **options), reward, groups, 2).episodes
    found = [episode for rollout in rollouts for episode in rollout.episodes]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        for name in ("group", "tokens", "ending", "kept_sets", "reward"):
            assert getattr(ours, name) == getattr(theirs, name)


def schedule(world, prompts, steps, saved=None):
    """Take steps with a stand-in sampler, whose token is the step and whose lengths are fixed."""
    options = RolloutConfig(samples=4, max_new_tokens=1000, carry_over=True)
    backlog = Backlog.load(saved, prompts, world) if saved else Backlog(world)
    trained, decode_steps = [], 0

    def sample(responses):
        nonlocal decode_steps
        decode_steps += max(each.limit - len(each.tokens) for each in responses) if responses else 0
        for each in responses:
            length = 1 + int(100 * random.Random(each.seed).lognormvariate(0, 1))
            each.tokens += [step] * (min(length, each.limit) - len(each.tokens))
            each.ending = "eos" if length <= each.limit else "length"

    for step in steps:
        finished = backlog.finish(prompts.draw(16 * step, 16, 0), options, step, sample)
        responses = list(chain(*world.gather([each.tokens for each in finished.responses])))
        for place, draw in enumerate(finished.groups):
            group = responses[4 * place : 4 * place + 4]
            assert max(group, key=len) == finished.versions[draw.group]
            trained.append((step, draw.group, group))
    return trained, dict(backlog.tensors()), backlog, decode_steps


def test_the_schedule_loses_and_starves_nothing_on_any_ranks(parts):
    _, prompts = parts
    trained, _, backlog, decode_steps = schedule(rlhf.World(), prompts, range(12))
    numbers = [group for _, group, _ in trained] + [each.draw.group for each in backlog.groups]
    assert sorted(numbers) == list(range(len(numbers)))
    longest = [(step, max(group, key=len)) for step, _, group in trained]
    assert max(step - tokens[0] for step, tokens in longest) <= 8
    assert any(len(tokens) == 1000 and tokens[0] > 0 for _, tokens in longest)
    assert decode_steps < 0.5 * 12 * 900  # the longest of 64 such responses

    first, saved, *_ = on_ranks(3, lambda world: schedule(world, prompts, range(5)))[1]
    rest, *_ = on_ranks(2, lambda world: schedule(world, prompts, range(5, 12), saved))[0]
    assert first + rest == trained


def logprobs_of(model, episode):
    logprobs = model(torch.tensor([episode.tokens])).logits[0, :-1].log_softmax(-1)
    return logprobs[torch.arange(len(logprobs)), episode.tokens[1:]][episode.start - 1 :]


@pytest.mark.parametrize(("placement", "estimator"), [("reward", "k1"), ("loss", "k3")])
def test_the_gradient_and_the_metrics_are_those_of_float64(runs, placement, estimator):
    options = [
        *CARRY,
        "algorithm=reinforce_pp",
        "rollout.prompts=8",
        "algorithm.correction_cap=1.3",
    ]
    options += ["kl.coef=0.2", f"kl.placement={placement}", f"kl.estimator={estimator}"]
    with runs.trainer(*options, "update.epochs=1", "update.minibatches=1") as ours:
        model = AutoModelForCausalLM.from_pretrained(ours.config.model.name).double()
        recorded, rollouts, versions, collect = record_gradients(ours), [], [], ours.source.collect
        ours.source.collect = lambda position: rollouts.append(collect(position)) or rollouts[-1]
        for _ in range(4):
            model.load_state_dict(ours.policy.model.state_dict())
            versions.append(copy.deepcopy(model))
            ours.step()
        found = ours.state.unreported["metrics"]

    rows = []
    for episode in rollouts[-1].episodes:
        drawers = torch.tensor(rollouts[-1].versions[episode.group][: episode.length])
        with torch.no_grad():
            by_version = torch.stack([logprobs_of(each, episode) for each in versions])
        ref, old, drawn = by_version[0], by_version[-1], by_version.gather(0, drawers[None])[0]
        assert episode.logprobs == pytest.approx(drawn.tolist(), abs=1e-4)
        rewards = (-0.2 * (old - ref) * (placement == "reward")).tolist()
        rewards[-1] += episode.reward
        returns = slow_math.gae(rewards, [0.0] * len(rewards), 1.0, 1.0)
        rows.append((episode, 3 - drawers, ref, old, drawn, returns))
    ages = torch.cat([row[1] for row in rows]).double()
    total = 0
    for row, advantages in zip(rows, slow_math.whiten([row[-1] for row in rows]), strict=True):
        episode, _, ref, old, drawn, _ = row
        new = logprobs_of(model, episode)
        kl = 0.2 * ((ref - new).exp() - 1 + new - ref) * (placement == "loss")
        losses = kl - (new - old).exp() * torch.tensor(advantages)
        total += ((old - drawn).exp().clamp(max=1.3) * losses).sum() / len(ages)
    total.backward()
    expected = {f"policy.{name}": weight.grad for name, weight in model.named_parameters()}
    assert relative_error(recorded[-1], expected) < 1e-4
    assert 0 < found["policy/capped_fraction"] < found["rollout/stale_fraction"] < 1
    assert found["rollout/stale_fraction"] == pytest.approx((ages > 0).double().mean().item())
    assert found["rollout/token_staleness"] == pytest.approx(ages.mean().item())
    assert found["rollout/staleness"] == ages.max()
    kl = fmean((drawn - ref).sum().item() for _, _, ref, _, drawn, _ in rows)
    assert found["kl/ref"] == pytest.approx(kl, abs=1e-4)
    assert found["policy/logprob_gap"] < 1e-4


def test_a_step_that_fails_leaves_no_trace_and_the_resume_is_exact(runs):
    failing_steps = []

    def reward(completion_ids, trainer_state):
        if trainer_state.global_step in failing_steps:
            raise ValueError("The judge is away.")
        return tiny.varied(completion_ids)

    options = [*CARRY, "run.steps=5", "reward.function=python:reward", "reward.retries=0"]
    options += ["rollout.top_p=0.95", "eval.every=2", "eval.limit=2", "kl.target=1"]
    with provided({"reward": reward}):
        whole = runs.train(*options)
        failing_steps.append(3)
        runs.train(*options, name="stopped", status=2)
        failing_steps.clear()
        resumed = runs.train(*options, name="stopped")
    assert "Resuming after step 3" in resumed.output
    resumed.assert_identical(whole)
    assert whole.column("rollout/carried_tokens")[2] > 0 < whole.column("rollout/staleness")[3]
    assert set(trained_groups(whole).values()) == {1}


def test_a_resume_may_turn_it_on_change_the_groups_and_turn_it_off(runs, tmp_path):
    options = [*CARRY, *GRPO]
    runs.train(*options, "run.steps=1", "rollout.carry_over=false", name="run")
    run = runs.train(*options, "run.steps=3", name="run")
    assert run.column("rollout/carried_groups")[-1] > 0
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.toy_rows(3))
    branch = [f"run.resume={run.checkpoints[-1]}", f"data.path={other}", "run.steps=4"]
    with runs.trainer(*options, *branch) as trainer:
        assert not trainer.generator.backlog.groups
    run = runs.train(
        *options, "run.steps=6", "rollout.carry_over=false", "rollout.samples=2", name="run"
    )
    assert Counter(trained_groups(run).values()) == {3: 9, 2: 9}
    assert sorted(trained_groups(run)) == list(range(18))
    assert not any(key.startswith("carried/") for key in run.tensors())


@pytest.mark.slow
def test_resampling_goes_on_past_the_end_of_what_was_carried(runs):
    options = [
        *CARRY,
        *GRPO,
        "algorithm=dapo",
        "reward.function=tests.helpers.tiny:varied_for_some",
    ]
    runs.train(*options, "run.steps=2", name="run")
    run = runs.train(*options, "run.steps=5", "rollout.carry_over=false", name="run")
    assert len(run.column("reward/mean")) == 5
    assert not any(key.startswith("carried/") for key in run.tensors())


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        [*GRPO, "algorithm=dapo", "reward.function=tests.helpers.tiny:varied_for_some"],
        ["algorithm=apo", "algorithm.advantage.samples=1", "algorithm.advantage.solved_score=0.3"],
        ["algorithm=remax", "rollout.max_staleness=1", "optim.lr=auto"],
        ["vllm.colocate=true"],
    ],
    ids=["dapo", "apo", "ahead", "vllm"],
)
def test_other_sources_and_samplers_carry_over_too(runs, monkeypatch, more):
    monkeypatch.setitem(sys.modules, "vllm", fake_package())
    run = runs.train(*CARRY, *more, "run.steps=4", "checkpoint.every=0")
    assert max(run.column("rollout/carried_tokens")) > 0 < max(run.column("rollout/staleness"))
    assert max(run.column("policy/logprob_gap")) < 1e-4
    assert len(set(trained_groups(run).values())) == 1


def test_a_loop_may_begin_the_order_anew_but_not_cut_its_batches(parts):
    policy, prompts = parts
    generator = rlhf.Generator(policy, 20, stop=["b", "c"], carry_over=True)
    reward = rlhf.Reward(tiny.varied)
    batches = [*prompts.batches(4, 2), *prompts.batches(4, 2, seed=1)]
    groups = [group for each in batches for group in rlhf.collect(generator, reward, each).groups]
    assert len({group.group for group in groups}) == len({group.seed for group in groups}) == 16
    before = generator.backlog
    with pytest.raises(UserError, match=r"as Prompts\.batches gives it"):
        rlhf.collect(generator, reward, batches[0][:2])
    looked_at = rlhf.collect(generator, reward, batches[0][:2], temperature=0.0)
    assert looked_at.groups == batches[0][:2]
    assert generator.backlog is before


def test_what_it_cannot_go_with_is_refused(runs):
    tools = runs.refusal(*CARRY, "env.tools=[builtin:calculator]")
    assert "cannot be put aside" in tools
    sft = runs.refusal(tiny.stage_of(runs.toy, "sft"), "rollout.carry_over=true")
    assert "rollout.carry_over" in sft
