"""The CUDA paths against the CPU. Accelerate keeps one device a process, so each run is a process of its own."""

from statistics import fmean

import pytest
import torch

from tests.distributed.test_ranks import COMMON, assert_same_run
from tests.helpers import launching, tiny
from tests.helpers.launching import TRAIN, torchrun
from tests.helpers.running import Run
from tests.training.test_algorithm_runs import LEARN

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def on_gpu(runs, *overrides, ranks=1, name=None):
    arguments, path = runs.arguments("hardware=gpu", *overrides, name=name)
    launcher = torchrun(ranks) if ranks > 1 else []
    assert "Hardware: gpu" in launching.run(
        [*launcher, *TRAIN, *arguments], NCCL_SOCKET_IFNAME="lo"
    )
    return Run(path)


@pytest.mark.parametrize(
    "option", ["parallel.offload=true", "model.attention=flex", "rollout.compile=true"]
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_float32_gives_the_cpus_run(runs, tmp_path, family, option):
    model = tiny.save_model(
        tmp_path / "model", family, head_dim=16
    )  # the least that flex attention takes
    options = [*COMMON, f"model.name={model}", "model.precision=fp32", "rollout.samples=3"]
    assert_same_run(on_gpu(runs, *options, option), runs.train(*options))


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_all_gpus_resume_and_give_the_cpus_run(runs, tmp_path, mode):
    options = [*COMMON, "model.precision=fp32", "critic.kind=separate", "eval.every=0"]
    options += [f"reward.model={tiny.save_classifier(tmp_path / 'rm')}"]
    for steps in (1, 2):
        layout = [f"parallel.mode={mode}", f"run.steps={steps}"]
        found = on_gpu(runs, *options, *layout, ranks=torch.cuda.device_count(), name="run")
    assert_same_run(found, runs.train(*options))


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=8", "optim.lr=2e-2"]])
def test_bf16_learns(runs, lora):
    run = on_gpu(runs, *LEARN, *lora, "model.precision=bf16", "rollout.prompts=32")
    assert fmean(run.column("reward/mean")[-2:]) > 0.5
    assert max(run.column("policy/logprob_gap")) < 0.3
