"""`--multirun`, with Hydra's own sweeper and launcher and with plugins."""

import importlib.util
import os
import signal

import pytest
import yaml

from rlhf import multirun, train
from rlhf.config.loader import load_config
from tests.helpers import launching
from tests.helpers.running import Run

pytestmark = pytest.mark.slow


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """The config that each job's process would load. A job with seed 13 fails."""
    configs = []

    def record(arguments):
        configs.append(load_config(arguments))
        return 1 if configs[-1].run.seed == 13 else 0

    monkeypatch.setattr(multirun, "_train_in_process", record)
    monkeypatch.chdir(tmp_path)
    return configs


def sweep(*overrides):
    return train.main(["--multirun", "+recipe=quickstart", "hardware=cpu", *overrides])


def test_a_sweep_runs_each_combination_and_leaves_text_and_the_folder_alone(jobs, capsys):
    fixed = ["rollout.stop=[a,010]", r"data.template={prompt}, it's \boxed{}", "~eval.every"]
    assert sweep("algorithm=ppo,grpo", r"data.system_prompt=a\ b,'c, d'", "run.dir=s", *fixed) == 0
    assert [(job.algorithm.name, job.data.system_prompt) for job in jobs] == [
        ("ppo", "a b"),
        ("ppo", "c, d"),
        ("grpo", "a b"),
        ("grpo", "c, d"),
    ]
    assert jobs[0].run.dir == "s/0-algorithm=ppo,data.system_prompt=a_b"
    assert jobs[3].data.template == r"{prompt}, it's \boxed{}"
    assert (jobs[3].rollout.stop, jobs[3].eval.every) == (["a", "010"], 10)
    assert "Job 4 of 4: algorithm=grpo" in capsys.readouterr().out
    assert os.listdir() == []


def test_a_recipe_can_hold_the_sweep_and_use_the_jobs_number(jobs, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [quickstart]\n"
        "run: {seed: '${hydra:job.num}'}\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {algorithm: 'glob(g*,exclude=gdpo)'}}}"
    )
    assert sweep("+recipe=mine.yaml") == 0
    assert [(job.algorithm.name, job.run.seed) for job in jobs] == [("grpo", 0), ("gspo", 1)]


def test_no_job_starts_unless_all_are_sound(jobs, capsys):
    assert sweep("update.minibatches=1,1000") == 2
    assert jobs == []
    assert "update.minibatches=1000" in capsys.readouterr().err


def test_a_failed_job_is_named_after_the_others_have_run(jobs, capsys):
    assert sweep("run.seed=13,14", "run.dir=s") == 1
    assert len(jobs) == 2
    assert "1 of 2 jobs failed: s/0-run.seed=13" in capsys.readouterr().err


def test_a_multirun_gives_each_job_its_folder_and_wandb_run_and_ends_with_a_table(
    runs, capsys, monkeypatch
):
    def forked(arguments):  # The two tests below start their jobs in new interpreters.
        launching.run([*launching.TRAIN, *arguments], forked=True)
        return 0

    monkeypatch.setattr(multirun, "_train_in_process", forked)
    arguments, path = runs.arguments("run.seed=0,1", "run.steps=1", "wandb.mode=offline")
    assert train.main(["--multirun", *arguments]) == 0
    assert sorted(job.name for job in path.iterdir()) == ["0-run.seed=0", "1-run.seed=1"]
    assert len({file.name for file in path.glob("*/wandb/offline-run-*/*.wandb")}) == 2
    ending = capsys.readouterr().out.partition("Rank  Run")[2]
    assert "1-run.seed=1" in ending
    assert "Verdict: unclear on eval/reward" in ending


def test_a_signal_saves_the_running_job_and_ends_the_sweep(runs):
    arguments, path = runs.arguments("run.seed=0,1", "run.steps=10000")
    with launching.started([*launching.TRAIN, "--multirun", *arguments]) as process:
        launching.wait_for_step(path / "0-run.seed=0", 1, process)
        process.terminate()
        launching.finish(process, 128 + signal.SIGTERM)
    (job,) = path.iterdir()
    assert Run(job).checkpoints


def test_optuna_maximises_the_evaluation_through_joblibs_launcher(runs):
    for plugin in ("hydra_optuna_sweeper", "hydra_joblib_launcher"):
        if importlib.util.find_spec(f"hydra_plugins.{plugin}") is None:
            pytest.skip(f"{plugin} is not installed")
    arguments, path = runs.arguments(
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=2",
        "hydra.sweeper.sampler.seed=0",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "optim.lr=tag(log,interval(1e-4,1e-1))",
        "env.kwargs.api_key=${oc.env:SWEEP_KEY}",
    )
    output = launching.run([*launching.TRAIN, "--multirun", *arguments], SWEEP_KEY="sk-of-a-sweep")
    rewards = [Run(job).column("eval/reward")[-1] for job in path.glob("[01]-optim.lr=*")]
    assert len(set(rewards)) == 2
    results = yaml.safe_load((path / ".hydra/optimization_results.yaml").read_text())
    assert results["best_value"] == max(rewards)
    assert "Joblib.Parallel" in output
    assert "sk-of-a-sweep" not in output
    assert not any(b"sk-of-a-sweep" in f.read_bytes() for f in path.rglob("*") if f.is_file())
