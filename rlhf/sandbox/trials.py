"""Try rows' tests before a run, to find those that cannot run or that any program would pass."""

import hashlib
import json
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from rlhf.config.schema import SandboxConfig
from rlhf.errors import UserError
from rlhf.sandbox.base import Sandbox
from rlhf.sandbox.bubblewrap import PACKAGES, PYTHON
from rlhf.sandbox.fusion import FusionSandbox
from rlhf.sandbox.local import LocalSandbox
from rlhf.sandbox.suites import TRYING_SCRIPT, PythonTests
from rlhf.usercode.failures import CallFailed
from rlhf.utils.files import cache_folder

logger = logging.getLogger(__name__)

_ROWS_PER_SANDBOX = 50
_SECONDS_BETWEEN_REPORTS = 20


class Trials:
    """Tries many rows in each sandbox, and remembers on disk the tests that were found sound."""

    def __init__(self, options: SandboxConfig, concurrency: int) -> None:
        self._seconds = options.timeout_seconds
        self._concurrency = concurrency
        # A row has two programs with the usual limits, beside the process that starts them.
        seconds = (2 * _ROWS_PER_SANDBOX + 1) * self._seconds
        wider = replace(options, timeout_seconds=seconds, processes=options.processes + 2)
        self._sandbox: Sandbox = FusionSandbox(wider) if options.url else LocalSandbox(wider)
        # To install or remove a package changes its folder.
        installed = [(folder, os.stat(folder).st_mtime_ns) for folder in PACKAGES]
        setting = repr([TRYING_SCRIPT, options, PYTHON, installed]).encode()
        self._path = cache_folder() / "code-tests" / hashlib.sha256(setting).hexdigest()[:24]
        self._faults: dict[str, str | None] = {}
        with suppress(OSError):
            self._faults = dict.fromkeys(self._path.read_text(errors="replace").split())
        self._num_tried = 0
        self._reported_at = time.monotonic()

    def faults(self, suites: list[PythonTests]) -> list[str | None]:
        """Return for each suite the end of a sentence on why it is of no use, or None."""
        keys = [suite.digest for suite in suites]
        untried = {k: s for k, s in zip(keys, suites, strict=True) if k not in self._faults}
        batches = [
            list(untried)[start : start + _ROWS_PER_SANDBOX]
            for start in range(0, len(untried), _ROWS_PER_SANDBOX)
        ]
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            results = pool.map(self._try, ([untried[key] for key in batch] for batch in batches))
            for batch, faults in zip(batches, results, strict=True):
                self._record(dict(zip(batch, faults, strict=True)))
        finally:
            pool.shutdown(cancel_futures=True)
        return [self._faults[key] for key in keys]

    def _try(self, suites: list[PythonTests]) -> list[str | None]:
        jobs = [suite.job | {"seconds": self._seconds} for suite in suites]
        try:
            execution = self._sandbox.run(TRYING_SCRIPT, json.dumps(jobs))
        except CallFailed as failure:
            raise UserError(f"To try the rows' tests, the run {failure}.") from None
        faults = [json.loads(line) for line in execution.stdout.splitlines()]
        if len(faults) == len(suites):
            return faults
        # The next row brought the sandbox down.
        cause = execution.limit or execution.stderr.strip().rpartition("\n")[2]
        rest = suites[len(faults) + 1 :]
        return [*faults, f"stop the sandbox ({cause})", *(self._try(rest) if rest else [])]

    def _record(self, faults: dict[str, str | None]) -> None:
        self._faults |= faults
        self._num_tried += len(faults)
        with suppress(OSError):  # It only saves time.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write("".join(f"\n{key}" for key, fault in faults.items() if fault is None))
        if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = time.monotonic()
            logger.info("Tried the tests of %d rows on an empty program", self._num_tried)
