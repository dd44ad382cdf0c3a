"""Hydra's sweep syntax: one job after another, each in a process, folder and W&B run of its own."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rlhf.config.loader import expand_sweep, load_config
from rlhf.errors import Interrupted, RunError, UserError
from rlhf.tracking.console import printable


def run_sweep(overrides: Sequence[str]) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "--multirun starts one process for each job. For several ranks, launch each job on its own."
        )
    jobs = expand_sweep(overrides)
    configs = [load_config(job) for job in jobs]  # all are checked before the first starts
    unnamed, failed = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-sweep", []
    for number, (job, config) in enumerate(zip(jobs, configs, strict=True)):
        varied = ",".join(override for override in job if override not in overrides)
        folder = Path(
            config.run.dir or unnamed, f"{number}-" + re.sub(r"[^\w.,=-]+", "_", varied)[:100]
        )
        print(printable(f"Job {number + 1} of {len(jobs)}: {varied}"), flush=True)
        if _run_job([*job, f"run.dir={folder}"]):
            failed.append(str(folder))
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(failed)}")


def _run_job(arguments: list[str]) -> int:
    """Its exit status. A signal ends the sweep, once the job has saved."""
    with subprocess.Popen([sys.executable, "-m", "rlhf.train", *arguments]) as process:
        before = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.wait()  # the terminal has sent it the signal too
            raise
        finally:
            signal.signal(signal.SIGTERM, before)
    if abs(status) % 128 in (signal.SIGINT, signal.SIGTERM) and not 0 < status < 128:
        raise Interrupted(abs(status) % 128)
    return status
