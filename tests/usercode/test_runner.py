"""The runner's bound on concurrency, its clock, and what becomes of a call that overruns."""

import os
import signal
import threading
import time
from concurrent.futures import wait
from contextlib import suppress

import pytest

from rlhf.errors import UserError
from rlhf.usercode import runner as runner_module
from rlhf.usercode.failures import CallFailed, CallTimedOut
from rlhf.usercode.runner import Runner


def compute(seconds):
    """Use this much of the processor, while holding the interpreter."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))
    return "done"


def test_no_more_calls_run_at_once_than_allowed():
    three = threading.Barrier(3, timeout=20)
    threads = set()

    def job():
        threads.add(threading.current_thread())
        three.wait()

    gate = threading.Event()
    runner = Runner("env", 30, concurrency=3)
    futures = [runner.submit(gate.wait) for _ in range(3)]
    futures += [runner.submit(job) for _ in range(30)]
    gate.set()
    for future in futures:
        future.result()
    assert len(threads) == 3


def test_time_in_the_queue_is_not_charged():
    runner = Runner("env", 0.3, concurrency=1)
    futures = [runner.submit(lambda: time.sleep(0.02)) for _ in range(25)]
    assert [future.exception() for future in futures] == [None] * 25


@pytest.mark.slow
def test_time_spent_waiting_for_the_interpreter_is_not_charged():
    runner = Runner("env", 2, concurrency=32)
    futures = [runner.submit(lambda: compute(0.1)) for _ in range(32)]
    assert [future.result() for future in futures] == ["done"] * 32


def test_a_call_that_overruns_is_stopped_and_frees_its_place():
    has_ended = threading.Event()

    def job():
        try:
            compute(60)
        finally:
            has_ended.set()

    runner = Runner("env", 0.1, concurrency=1)
    overrunning = runner.submit(job)
    assert runner.submit(lambda: "next").result(20) == "next"
    assert isinstance(overrunning.exception(), CallTimedOut)
    assert has_ended.wait(20)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="needs the times of threads by their ids")
def test_a_call_that_cannot_be_stopped_stops_the_run(monkeypatch):
    monkeypatch.setattr(runner_module, "_MOST_WASTED_CPU_SECONDS", 0.05)
    may_end = threading.Event()

    def stubborn():
        while not may_end.is_set():
            with suppress(BaseException):
                compute(0.5)

    def check_for_a_while():
        for _ in range(400):
            runner.check_abandoned_calls()
            time.sleep(0.05)

    runner = Runner("reward", 0.1)
    try:
        wait([runner.submit(stubborn)])
        with pytest.raises(UserError, match=r"reward\.processes=true"):
            check_for_a_while()
    finally:
        may_end.set()


def test_a_stopping_run_ends_its_calls_at_once():
    is_stopping = threading.Event()
    never = threading.Event()
    runner = Runner("env", 999, concurrency=1, is_stopping=is_stopping.is_set)
    futures = [runner.submit(lambda: never.wait(30)) for _ in range(3)]
    is_stopping.set()
    assert [str(future.exception(20)) for future in futures] == ["was interrupted"] * 3
    never.set()


def test_a_call_that_leaves_its_directory_deleted_is_brought_back(tmp_path):
    def job():
        (tmp_path / "scratch").mkdir()
        os.chdir(tmp_path / "scratch")
        (tmp_path / "scratch").rmdir()
        raise ValueError("late")

    before = os.getcwd()
    with pytest.raises(CallFailed, match="ValueError: late"):
        Runner("reward", 30).call(job)
    assert os.getcwd() == before


def test_ctrl_c_outside_training_is_no_failure_of_the_call():
    def job():
        raise KeyboardInterrupt

    # A process that was started in the background ignores Ctrl-C.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Runner("reward", 30).call(job)
    finally:
        signal.signal(signal.SIGINT, previous)
