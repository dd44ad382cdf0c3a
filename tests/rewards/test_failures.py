"""Whatever a reward function does to the process, the run follows its failure policy."""

import os
import signal
from types import SimpleNamespace

import pytest

from rlhf.core.sources import StopWhenAllFail
from tests.helpers import launching, tiny

FIRST_CALL_FAILS = """
import asyncio, itertools, os, sys, time
calls = itertools.count()

def swallow():
    try:
        sum(1 for _ in itertools.count())
    except:
        pass

{prefix} def score(solution_str):
    if next(calls) == 0:
        {statement}
    return len(solution_str)
"""
ONE_STEP = ["run.steps=1", "eval.every=0", "reward.retries=0"]


def first_call_does(statement, is_async=False):
    prefix = "async " if is_async else ""
    return FIRST_CALL_FAILS.replace("{prefix} ", prefix).format(statement=statement)


@pytest.mark.parametrize("place", ["main thread", "threads", "event loop"])
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("sys.exit()", "tried to exit with"),  # with 0, once wandb has replaced sys.exit
        ("os._exit(0)", "tried to exit with 0"),
        ("raise KeyboardInterrupt", "raised KeyboardInterrupt"),
        ("raise BaseException('odd')", "raised BaseException: odd"),
    ],
)
@pytest.mark.slow
def test_an_attempt_to_end_the_process_is_a_counted_failure(
    runs, function, place, statement, cause
):
    reward = function(first_call_does(statement, is_async=place == "event loop"))
    threads = f"reward.threads={place == 'threads'}"
    run = runs.train(reward, threads, *ONE_STEP, "reward.on_failure=skip")
    assert run.column("reward/failures") == [1]
    assert cause in run.output
    assert "mine.py, line" in run.output


def test_an_exit_stops_the_run_with_its_last_whole_step_saved(runs, function):
    source = "def score(completions, trainer_state):\n"
    source += "    if trainer_state.global_step == 1: raise SystemExit(0)\n"
    source += "    return list(map(len, completions))"
    run = runs.train(function(source), "eval.every=0", status=2)
    assert "tried to exit with 0" in run.output
    assert [path.name for path in run.checkpoints] == ["step-000001"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "is_async", "threads"),
    [
        ("swallow()", False, False),
        ("await asyncio.sleep(999)", True, False),
        ("time.sleep(30)", False, True),
    ],
)
def test_a_call_that_never_returns_is_a_counted_failure(
    runs, function, statement, is_async, threads
):
    options = ["reward.timeout_seconds=0.3", f"reward.threads={threads}", "reward.on_failure=skip"]
    run = runs.train(function(first_call_does(statement, is_async)), *ONE_STEP, *options)
    assert run.column("reward/failures") == [1]
    assert "no answer within reward.timeout_seconds=0.3" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 9])
def test_a_run_in_which_every_reward_fails_stops_with_the_cause(runs, function, steps):
    reward = function("def score(completions): return 1 / 0")
    options = ["reward.retries=0", "reward.on_failure=skip", "eval.every=0", f"run.steps={steps}"]
    run = runs.train(reward, *options, status=2)
    assert "ZeroDivisionError" in run.output.rpartition("rlhf: ")[2]
    assert len(run.metrics) < min(steps, 5)
    assert not (run.path / "final").exists()


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 20])
def test_a_reward_that_never_gives_a_score_stops_the_run(runs, function, steps):
    reward = function("def score(solution_str):\n    return None")
    run = runs.train(reward, "eval.every=0", f"run.steps={steps}", status=2)
    assert "without `return`" in run.output.rpartition("rlhf: ")[2]
    assert len(run.metrics) < min(steps, 8)
    assert not (run.path / "final").exists()


@pytest.mark.slow
def test_a_run_that_ends_early_without_any_score_is_not_exported(runs, function):
    reward = function("def score(solution_str):\n    return None")
    run = runs.train(reward, "eval.every=0", "run.steps=20", "run.max_responses=1", status=2)
    assert "No response had a reward" in run.output
    assert not (run.path / "final").exists()


def test_a_function_that_forgets_return_stops_the_run_even_in_a_sum(runs, function):
    forgetful = function("def score(solution_str):\n    len(solution_str)").removeprefix("reward.")
    terms = [f"reward.terms.mine.{forgetful}", "reward.terms.short.function=builtin:length"]
    assert "has no `return`" in runs.refusal(*terms)


def test_a_reward_that_has_scored_may_then_not_apply_for_many_steps():
    rewards = iter([None] * 9 + [1.0] + [None] * 50)

    def collect(position):
        return SimpleNamespace(outcomes=[SimpleNamespace(reward=next(rewards), failures=0)])

    source = StopWhenAllFail(SimpleNamespace(collect=collect), steps_left=60, has_scored=False)
    assert sum(source.collect(step).outcomes[0].reward or 0 for step in range(60)) == 1


@pytest.mark.slow
def test_a_response_whose_greedy_baseline_failed_is_not_trained_on(runs, function):
    source = "calls = []\ndef score(completions):\n    calls.append(1)\n"
    source += "    return [1 / (len(calls) - 2)] * 5"
    options = ["algorithm=remax", "reward.retries=0", "reward.on_failure=skip", "eval.every=0"]
    run = runs.train(function(source), *options)
    assert run.column("reward/failures") == [5, 0]
    assert run.column("update/steps")[0] == 0


MEDDLER = """
import io, os, signal, sys, threading, torch

def meddle():
    os.chdir({folder!r})
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_num_threads(2)
    sys.stdout = sys.stderr = io.StringIO()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.alarm(999)

def polite(solution_str):
    return len(solution_str)

def rude(solution_str):
    meddle()
    return len(solution_str)

meddle()
"""


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.slow
def test_a_reward_that_changes_the_process_has_no_effect_on_the_run(
    runs, function, tmp_path, threads
):
    source = MEDDLER.format(folder=str(tmp_path))
    before = (os.getcwd(), signal.getsignal(signal.SIGTERM))
    expected = runs.train(function(source.removesuffix("meddle()\n"), "polite"))
    run = runs.train(function(source, "rude"), f"reward.threads={threads}")
    run.assert_identical(expected)
    assert "The model is in" in run.output
    assert (os.getcwd(), signal.getsignal(signal.SIGTERM)) == before
    assert signal.alarm(0) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "def score(answer, bonus):\n"
        "    return [cases.pop() + len(cases) for cases in answer if bonus.append(1) is None]",
        "def score(solution_str, ground_truth, bonus):\n"
        "    return ground_truth.pop() + len(ground_truth) + 0 * bonus.pop()",
        "def score(queries, prompts, labels, bonus):\n"
        "    return [cases.pop() + len(cases) for cases in labels]",
    ],
    ids=["trl", "verl", "openrlhf"],
)
def test_a_reward_that_changes_its_arguments_changes_nothing_else(runs, function, tmp_path, source):
    data = tiny.write_rows(tmp_path / "cases.jsonl", [{"prompt": "a", "answer": [5, 6, 7, 8]}])
    options = [f"data.path={data}", "data.answer_column=answer", "reward.kwargs.bonus=[1]"]
    options += ["rollout.prompts=1", "rollout.samples=4", "eval.every=0"]
    assert [sample["reward"] for sample in runs.train(function(source), *options).samples] == [
        11
    ] * 8


def test_a_function_that_uses_alarms_runs_in_a_main_thread(runs, function):
    source = "import signal\ndef score(solution_str):\n"
    source += "    signal.signal(signal.SIGALRM, signal.SIG_DFL)\n    return 1"
    assert "reward.threads=false" in runs.refusal(function(source), "reward.threads=true")
    assert runs.train(function(source), *ONE_STEP).column("reward/mean") == [1]


def test_a_file_that_exits_on_import_is_refused(runs, function):
    assert "tried to exit with 0" in runs.refusal(function("import sys\nsys.exit(0)"))


PROCESSES = """
import multiprocessing, time

def size(text):
    return len(text)

def terminates(completions):
    for _ in range(5):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join()
    return [child.exitcode] * len(completions)

def spawns(completions):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(size, ["abc"] * len(completions))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "score"), [("terminates", -signal.SIGTERM), ("spawns", 3)])
def test_a_reward_may_start_and_stop_processes(runs, function, name, score):
    options = [function(PROCESSES, name), *ONE_STEP, "reward.timeout_seconds=60"]
    arguments, path = runs.arguments(*options)
    output = launching.run([*launching.TRAIN, *arguments], forked=True)
    assert "Stopping" not in output
    assert launching.Run(path).column("reward/mean") == [score]


IN_A_WORKER = """
import ctypes, os, pathlib, signal

def score(solution_str, folder):
    marks = pathlib.Path(folder)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if not (marks / "hung").exists():
        (marks / "hung").write_text(str(os.getpid()))
        sum(range(10**15))  # compiled code that never returns to Python
    if not (marks / "exited").exists():
        (marks / "exited").touch()
        ctypes.CDLL(None).exit(0)
    return {"score": 1, "pid": os.getpid()}
"""


@pytest.mark.slow
def test_a_worker_is_killed_when_it_overruns_and_replaced_when_it_dies(runs, function, tmp_path):
    options = ["reward.processes=true", "reward.concurrency=1", "reward.timeout_seconds=0.5"]
    options += ["reward.on_failure=skip", f"reward.kwargs.folder={tmp_path}"]
    run = runs.train(function(IN_A_WORKER), *ONE_STEP, *options)
    assert [sample["reward"] for sample in run.samples] == [None, None, 1, 1, 1]
    (pid,) = {sample["extras"]["pid"] for sample in run.samples[2:]}
    assert pid != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "hung").read_text()), 0)


@pytest.mark.slow
def test_workers_give_the_same_run_and_the_same_logs(runs):
    options = ["reward.function=builtin:regex", "reward.kwargs.pattern=a"]
    run = runs.train(*options, "reward.processes=true")
    run.assert_identical(runs.train(*options))
    assert run.column("reward/format_rate")


BURNER = """
import itertools, threading
calls = itertools.count()
has_ended = threading.Event()

def score(completions):
    if next(calls) == 0:
        try:
            sum(1 for _ in itertools.count())
        finally:
            has_ended.set()
    return [has_ended.wait(0.2)] * len(completions)
"""


@pytest.mark.slow
def test_a_call_that_overruns_while_sampling_ahead_is_stopped(runs, function):
    options = ["rollout.max_staleness=1", "reward.timeout_seconds=0.4", "eval.every=0"]
    assert runs.train(function(BURNER), *options).column("reward/mean") == [1, 1]
