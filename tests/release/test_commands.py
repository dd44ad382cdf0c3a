"""The commands, scripts and metric names that the manual of release 0.1.0 gave."""

import importlib
import os

import pytest

from tests.helpers.running import ROOT

COMMAND_OPTIONS = {
    "rlhf.train": ["--multirun", "quickstart"],
    "rlhf.evaluate": ["quickstart"],
    "rlhf.report": ["RUN_DIR", "--output"],
    "rlhf.dashboard": ["entity", "project"],
}
SCRIPT_MODULES = [
    "scripts.benchmark.__main__",
    "scripts.benchmark.cartpole",
    "scripts.benchmark.overlap",
    "scripts.check_vllm",
    "scripts.compare_algorithms",
    "scripts.pipeline",
    "scripts.write_configuration",
    "tests.kill_drill",
    "tests.staleness_table",
]
SHELL_SCRIPTS = ["scripts/check_gpu.sh", "scripts/test.sh", "scripts/train.sh"]
FILES = [
    "scripts/train.slurm",
    "configs/launch/ddp.yaml",
    "configs/launch/fsdp2.yaml",
    "configs/sweep.yaml",
]
# The stored runs of test_stored_formats.py hold the names that every run logs.
METRICS_BY_OVERRIDES = {
    "algorithm=dapo": ["rollout/rounds"],
    "algorithm=m2po": ["policy/dropped_fraction"],
    "eval.samples=2 eval.temperature=1": ["eval/pass@2"],
    "rollout.max_staleness=1": [
        "rollout/staleness",
        "policy/capped_fraction",
        "perf/trainer_wait_seconds",
        "perf/sampler_wait_seconds",
    ],
}


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_a_released_command_lists_its_released_options(command, capsys):
    try:
        status = importlib.import_module(command).main(["--help"])
    except SystemExit as stop:
        status = stop.code
    assert not status
    usage = capsys.readouterr().out
    assert [option for option in COMMAND_OPTIONS[command] if option not in usage] == []


@pytest.mark.parametrize("module", SCRIPT_MODULES)
def test_a_released_script_imports(module):
    assert importlib.import_module(module).__doc__


def test_the_released_shell_scripts_and_launch_files_are_in_place():
    assert [name for name in SHELL_SCRIPTS if not os.access(ROOT / name, os.X_OK)] == []
    assert [name for name in FILES if not (ROOT / name).is_file()] == []


@pytest.mark.slow
@pytest.mark.parametrize("overrides", METRICS_BY_OVERRIDES)
def test_an_option_logs_its_released_metrics(runs, overrides):
    run = runs.train("rollout.prompts=2", *overrides.split())
    assert set(METRICS_BY_OVERRIDES[overrides]) <= set(run.metrics[-1])
