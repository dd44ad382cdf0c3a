"""Start the product in processes of its own, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from rlhf.utils.threads import in_background
from tests.helpers.forking import Forked
from tests.helpers.running import ROOT, Run

TRAIN = ["-m", "rlhf.train"]
TIMEOUT = 240


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = [
        "--master-addr=127.0.0.1",
        f"--master-port={port or free_port()}",
        "--local-addr=127.0.0.1",
    ]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]


@contextmanager
def started(arguments, cwd=ROOT, forked=False, **environment):
    """A `forked` process starts quickly, but its libraries were imported before `environment`."""
    arguments, environment = [*map(str, arguments)], os.environ | environment
    if forked:
        process = Forked(arguments[1], arguments[2:], cwd, environment)
    else:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=cwd, env=environment, start_new_session=True, **output
        )
    try:
        yield process
    finally:
        # A launcher passes SIGTERM on to its ranks, which are in sessions of their own.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()


def finish(process, status=0):
    output = in_background(process.stdout.read).result(TIMEOUT)
    assert process.wait(TIMEOUT) == status, output
    return output


def run(arguments, status=0, **options):
    with started(arguments, **options) as process:
        return finish(process, status)


@contextmanager
def ranks(count, arguments, **environment):
    """Start processes with a launcher's variables, so that a test sees each rank's own exit."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    own = (
        [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        if count > 1
        else [{}]
    )
    with ExitStack() as stack:
        yield [
            stack.enter_context(started(arguments, forked=True, **environment, **variables))
            for variables in own
        ]


def run_ranks(count, arguments, status=0, **environment):
    with ranks(count, arguments, **environment) as processes:
        endings = [in_background(partial(finish, process, status)) for process in processes]
        return [ending.result() for ending in endings]


def wait_for(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def wait_for_step(path, step, process):
    wait_for(lambda: max(Run(path).column("step"), default=-1) >= step, process)
