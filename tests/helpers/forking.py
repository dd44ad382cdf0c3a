"""Processes forked from one that has imported the libraries, since that is the slow part."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["rlhf.run.plan", "transformers.models.llama.modeling_llama"])


def _run(module, arguments, cwd, environment, output):
    gc.freeze()
    multiprocessing.set_start_method(None, force=True)  # as in a process of its own
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class Forked:
    """`python -m MODULE ARGUMENTS`, with as much of `subprocess.Popen` as the tests use."""

    def __init__(self, module, arguments, cwd, environment):
        reader, writer = _CONTEXT.Pipe(duplex=False)
        with reader, writer:
            self._process = _CONTEXT.Process(
                target=_run, args=(module, arguments, cwd, environment, writer)
            )
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid, self.terminate, self.kill = (
            self._process.pid,
            self._process.terminate,
            self._process.kill,
        )

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()
