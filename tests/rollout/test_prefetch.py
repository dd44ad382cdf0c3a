"""Rollouts that run ahead of training, and the correction for their age."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf.algorithms import Batch
from rlhf.config.loader import load_config
from rlhf.core.objective import LossWeights
from rlhf.distributed.sharing import MetricAccumulator
from rlhf.kernels.cpu.runtime import release_workers
from rlhf.models.layouts.microbatch import ModelOutputs
from tests.helpers.models import plain_scores
from tests.helpers.running import objective_of

AHEAD = ["rollout.max_staleness=2", "run.steps=6", "optim.lr=1e-2"]


def trained_prompts(run):
    return [
        (sample["step"], sample["prompt"]) for sample in run.samples if sample["split"] == "train"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["model.lora.rank=0", "model.lora.rank=2"])
def test_an_episode_carries_the_version_that_sampled_it_and_the_bound_holds(runs, weights):
    versions, ages = [], []
    model_name = load_config(runs.toy).model.name
    with runs.trainer(*AHEAD, weights, "eval.every=0") as trainer:
        policy_weights = trainer.policy.actor.weights
        for step in range(6):
            versions.append(AutoModelForCausalLM.from_pretrained(model_name))
            versions[-1].load_state_dict(dict(policy_weights.merged()))
            trainer.begin("train")
            rollout = trainer.source.collect(trainer.state.position)
            trainer.source.wait_until_full()
            for episode in rollout.episodes:
                expected = plain_scores(versions[rollout.policy_version], episode, 1.0)[0]
                assert episode.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(trainer.source, "collect", lambda _, rollout=rollout: rollout)
                trainer.step()
            ages.append(trainer.state.unreported["metrics"]["rollout/staleness"])
            assert ages[-1] == step - rollout.policy_version
    assert ages == [0, 1, 2, 2, 2, 2]


@pytest.mark.slow
def test_no_prompt_is_lost_or_repeated_over_a_resume_and_no_thread_is_left(runs):
    runs.train(*AHEAD, "run.max_responses=15", name="run")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rollouts")]
    resumed = runs.train(*AHEAD, "eval.every=2", name="run")
    assert trained_prompts(resumed) == trained_prompts(runs.train("run.steps=6"))
    assert {"perf/trainer_wait_seconds", "perf/sampler_wait_seconds", "perf/sample_seconds"} < set(
        resumed.metrics[-1]
    )


@pytest.mark.slow
def test_an_evaluation_sees_the_newest_weights(runs):
    run = runs.train(*AHEAD)
    again = runs.train(f"model.name={run.path}/final", "run.steps=0")
    assert [s["response"] for s in run.samples[-5:]] == [s["response"] for s in again.samples]


def test_a_failure_in_the_background_stops_the_run_with_its_error(runs, tmp_path):
    code = (
        "calls = []\n"
        "def score(completions):\n"
        "    calls.append(1)\n"
        "    return [1 / (len(calls) < 4)] * len(completions)"
    )
    (tmp_path / "fails.py").write_text(code)
    run = runs.train(
        *AHEAD,
        f"reward.function={tmp_path}/fails.py:score",
        "reward.retries=0",
        "eval.every=0",
        status=2,
    )
    assert "ZeroDivisionError" in run.output
    assert run.checkpoints[-1].name == "step-000003"


@pytest.mark.parametrize("correction", ["decoupled", "none"])
def test_the_corrected_loss_and_its_gradient_are_those_of_the_formula(toy, correction):
    objective = objective_of(load_config([*toy, *AHEAD, f"algorithm.correction={correction}"]))
    torch.manual_seed(0)
    sampler, old, now = (
        -2 + torch.randn(1, 40, dtype=torch.float64) * spread for spread in (0.7, 0.15, 0.15)
    )
    advantages, now = torch.randn(1, 40, dtype=torch.float64), now.requires_grad_()
    batch = Batch.of(
        torch.ones(1, 40), sampler_logprobs=sampler, old_logprobs=old, advantages=advantages
    )
    found = objective(
        ModelOutputs(now, now * 0),
        batch,
        LossWeights(torch.full((1, 40), 1 / 40).double(), 40),
        MetricAccumulator(),
    )

    expected = 0
    for b, o, n, a in zip(
        sampler[0].tolist(), old[0].tolist(), now[0], advantages[0].tolist(), strict=True
    ):
        weight, ratio = (
            (min(math.exp(o - b), 2), (n - o).exp())
            if correction == "decoupled"
            else (1, (n - b).exp())
        )
        loss = max(-a * ratio, -a * ratio.clamp(0.8, 1.2))
        expected = expected + weight * (min(loss, -3 * a) if a < 0 else loss) / 40
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, now)[0] for loss in (found, expected)))


def test_a_background_thread_gives_up_its_openmp_workers_and_gets_them_back():
    process = psutil.Process()
    if not any("libgomp" in region.path for region in process.memory_maps()):
        pytest.skip("needs GNU OpenMP")

    def threads():
        return {thread.id for thread in process.threads()}

    def work():
        torch.set_num_threads(2)
        before = threads()
        total = torch.ones(1 << 20).sum()
        workers = threads() - before
        release_workers()
        deadline = time.monotonic() + 10
        while workers & threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert workers - threads()
        assert torch.ones(1 << 20).sum() == total

    count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    finally:
        torch.set_num_threads(count)


def test_m2po_is_not_corrected_twice(runs):
    assert (
        "policy/capped_fraction"
        not in runs.train(*AHEAD, "algorithm=m2po", "run.steps=2").metrics[-1]
    )
    assert "allows for stale samples itself" in runs.refusal(
        *AHEAD, "algorithm=m2po", "algorithm.correction=decoupled"
    )
