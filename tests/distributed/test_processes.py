"""Ranks that real launchers start, and what the others do when one of them fails."""

import signal
from contextlib import ExitStack

import pytest

from tests.distributed.test_ranks import COMMON, assert_same_run
from tests.helpers import launching
from tests.helpers.launching import TRAIN, torchrun
from tests.helpers.running import ROOT, Run

pytestmark = pytest.mark.slow


def test_two_launchers_train_together_as_two_nodes(runs):
    arguments, path = runs.arguments(*COMMON, "wandb.mode=offline")
    port = launching.free_port()
    with ExitStack() as stack:
        launchers = [torchrun(1, "--nnodes=2", f"--node-rank={node}", port=port) for node in (0, 1)]
        nodes = [
            stack.enter_context(launching.started([*launcher, *TRAIN, *arguments]))
            for launcher in launchers
        ]
        outputs = [launching.finish(node) for node in nodes]
    assert "2 ranks with ddp" in outputs[0]
    assert "step" not in outputs[1]
    assert len(list(path.glob("wandb/offline-run-*"))) == 1
    assert_same_run(Run(path), runs.train(*COMMON))


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_our_accelerate_configs_launch_what_they_say(runs, mode):
    arguments, path = runs.arguments("model.precision=fp32")
    launcher = [
        "-m",
        "accelerate.commands.launch",
        f"--config_file={ROOT}/configs/launch/{mode}.yaml",
    ]
    address = [
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={launching.free_port()}",
    ]
    assert f"2 ranks with {mode}" in launching.run([*launcher, *address, *TRAIN, *arguments])
    assert Run(path).column("step") == [0, 1, 2]


def test_accelerate_starting_one_cpu_process_for_two_is_refused(runs):
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", "2"]
    assert "started one process, not several" in launching.run(
        [*launcher, *TRAIN, *runs.arguments()[0]], status=1
    )


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "FSDP1"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8"),
    ],
)
def test_an_unsupported_launch_mode_is_refused_by_name(runs, monkeypatch, environment, name):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert name in runs.refusal()


def test_a_signal_to_one_rank_saves_and_stops_all(runs):
    arguments, path = runs.arguments(
        "run.steps=9999", "parallel.mode=fsdp2", "eval.every=0", "checkpoint.every=9999"
    )
    with launching.ranks(2, [*TRAIN, *arguments]) as ranks:
        launching.wait_for_step(path, 2, ranks[0])
        ranks[1].terminate()
        for rank in ranks:
            launching.finish(rank, 128 + signal.SIGTERM)
    assert Run(path).checkpoints[-1].name == f"step-{Run(path).column('step')[-1]:06d}"


def test_a_dead_rank_ends_the_others_with_a_message_and_the_run_resumes(runs):
    arguments, path = runs.arguments("run.steps=9999", "checkpoint.every=2", name="run")
    with launching.ranks(2, [*TRAIN, *arguments]) as (survivor, victim):
        launching.wait_for_step(path, 3, survivor)
        victim.kill()
        output = launching.finish(survivor, 1)
    assert "lost contact with another rank" in output
    assert "Traceback" not in output
    steps = Run(path).column("step")[-1] + 1
    assert runs.train(f"run.steps={steps}", name="run").column("step") == list(range(steps + 1))


def test_a_bad_reward_on_one_rank_stops_all_with_its_message_and_a_checkpoint(runs):
    arguments, path = runs.arguments(
        "run.steps=5", "reward.function=tests.helpers.rank_worker:fails_on_rank_one"
    )
    assert all(
        "returned NaN" in output
        for output in launching.run_ranks(2, [*TRAIN, *arguments], status=2)
    )
    assert [checkpoint.name for checkpoint in Run(path).checkpoints] == ["step-000002"]
