"""The trial passes of `update.microbatch_tokens=auto` leave no trace in a run."""

import json

import pytest

from tests.distributed.test_ranks import COMMON, assert_same_run
from tests.helpers import launching
from tests.helpers.running import Run
from tests.simulated_cuda import guard

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(guard.obstacle() is not None, reason=str(guard.obstacle())),
]


def test_two_ranks_size_themselves_and_give_the_cpus_run(runs, tmp_path):
    options = [*COMMON, "rollout.prompts=3", "rollout.max_new_tokens=4", "eval.every=0"]
    on_gpu = ["hardware=gpu", "model.precision=fp32", "update.microbatch_tokens=auto"]
    jobs = [runs.arguments(*options, *on_gpu, f"parallel.mode={mode}") for mode in ("ddp", "fsdp2")]
    (tmp_path / "jobs.json").write_text(json.dumps([arguments for arguments, _ in jobs]))
    guard.build()
    command = ["-m", "tests.simulated_cuda", "tests.simulated_cuda.jobs", tmp_path / "jobs.json"]
    launching.run_ranks(2, command)
    expected = runs.train(*options)
    for _, path in jobs:
        assert_same_run(Run(path), expected)
