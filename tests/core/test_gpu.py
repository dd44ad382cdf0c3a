"""Whole runs on a GPU against the CPU. Each has a process, as Accelerate keeps one device in it.

tests/kernels/test_cuda.py tests the fast paths one by one.
"""

from statistics import fmean

import pytest
import torch

from tests.core.test_algorithm_runs import LEARN
from tests.distributed.test_ranks import COMMON, assert_same_run
from tests.helpers import launching, tiny
from tests.helpers.launching import TRAIN, torchrun
from tests.helpers.running import Run
from tests.kernels.test_cuda import HAS_PAGED_FLASH

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

SCENARIOS = {
    "entropy_bonus": ["algorithm.entropy_coef=0.01"],
    "lora": ["model.lora.rank=2", "model.activation_checkpointing=true"],
    "graphs_beside_training": ["rollout.max_staleness=1", "run.steps=4"],
    "conversation": ["env.name=tests.rollout.test_multi_turn:Echo", "env.max_turn_tokens=2"],
}


def on_gpu(runs, *overrides, ranks=1, name=None, **environment):
    arguments, path = runs.arguments("hardware=gpu", *overrides, name=name)
    launcher = torchrun(ranks) if ranks > 1 else []
    output = launching.run([*launcher, *TRAIN, *arguments], NCCL_SOCKET_IFNAME="lo", **environment)
    assert "Hardware: gpu" in output
    failures = [line for line in output.splitlines() if "failed its check" in line]
    assert not [line for line in failures if HAS_PAGED_FLASH or "paged cache" not in line]
    return Run(path)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_fast_paths_give_the_cpus_run(runs, scenario):
    options = [*COMMON, "model.precision=fp32", "rollout.samples=3", *SCENARIOS[scenario]]
    assert_same_run(on_gpu(runs, *options), runs.train(*options))


def test_the_plain_paths_give_the_cpus_run(runs):
    options = [*COMMON, "model.precision=fp32", "rollout.samples=3"]
    assert_same_run(on_gpu(runs, *options, RLHF_PLAIN_CUDA="1"), runs.train(*options))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_offloading_gives_the_cpus_run(runs, tmp_path, family):
    model = tiny.save_model(tmp_path / "model", family)
    options = [*COMMON, f"model.name={model}", "model.precision=fp32", "rollout.samples=3"]
    assert_same_run(on_gpu(runs, *options, "parallel.offload=true"), runs.train(*options))


def test_a_deterministic_run_resumes_exactly(runs):
    options = [*COMMON, "run.deterministic=true", "rollout.samples=3", "eval.every=0"]
    on_gpu(runs, *options, "run.steps=1", name="resumed")
    on_gpu(runs, *options, name="resumed").assert_identical(on_gpu(runs, *options))


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_all_gpus_resume_and_give_the_cpus_run(runs, tmp_path, mode):
    options = [*COMMON, "model.precision=fp32", "critic.kind=separate", "eval.every=0"]
    options += [f"reward.model={tiny.save_classifier(tmp_path / 'rm')}"]
    for steps in (1, 2):
        layout = [f"parallel.mode={mode}", f"run.steps={steps}"]
        found = on_gpu(runs, *options, *layout, ranks=torch.cuda.device_count(), name="run")
    assert_same_run(found, runs.train(*options))


@pytest.mark.parametrize(
    "options",
    [["model.precision=fp16"], [], ["model.lora.rank=8", "optim.lr=2e-2"]],
    ids=["fp16", "auto", "auto with lora"],
)
def test_16_bits_learn(runs, options):
    run = on_gpu(runs, *LEARN, "model.precision=auto", *options, "rollout.prompts=32")
    assert fmean(run.column("reward/mean")[-2:]) > 0.5
    assert max(run.column("policy/logprob_gap")) < 0.3
