"""Open the sandbox that the config asks for, and try it before any model loads."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from rlhf.config.schema import SandboxConfig
from rlhf.errors import UserError
from rlhf.sandbox.base import Sandbox
from rlhf.sandbox.bubblewrap import ALTERNATIVES
from rlhf.sandbox.fusion import FusionSandbox
from rlhf.sandbox.local import LocalSandbox
from rlhf.usercode.failures import CallFailed

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 30.0
# A child that has exited counts as a process until it is waited for.
_COUNT_PROCESSES = """
import os
count = 1
try:
    while count < 5:
        if os.fork() == 0:
            os._exit(0)
        count += 1
finally:
    print(count)
"""

_MOST_CHARACTERS = 2000  # of each stream that the policy is shown


@functools.cache
def open_sandbox(options: SandboxConfig) -> Sandbox:
    """Return a sandbox that has run a program, or raise a `UserError` with the cause and a fix."""
    trial = replace(options, timeout_seconds=_PROBE_SECONDS)
    if options.url:
        _check_server(FusionSandbox(trial))
        return FusionSandbox(options)
    if options.unconfined:
        logger.warning("sandbox.unconfined=true: the model's programs can do whatever you can.")
    else:
        _check_bubblewrap(LocalSandbox(replace(trial, processes=3)))
    return LocalSandbox(options)


def _check_server(sandbox: FusionSandbox) -> None:
    try:
        execution = sandbox.run("print(input())", stdin="ready\n")
    except CallFailed as failure:
        raise UserError(f"The run {failure}. Check that a SandboxFusion server is there.") from None
    if execution.stdout.strip() != "ready":
        raise UserError(
            f"The server at sandbox.url cannot run a Python program: {execution.stderr[-300:]!r}. "
            "Check its Python runtime, or raise sandbox.memory_mb."
        )


def _check_bubblewrap(sandbox: LocalSandbox) -> None:
    """Check that a sandbox starts, and that its limit of three processes binds."""
    try:
        execution = sandbox.run(_COUNT_PROCESSES)
    except CallFailed as failure:
        raise UserError(
            f"A model's programs cannot be confined: bubblewrap {failure}.\nIt must be version 0.8 "
            "or newer, and a user other than root must be allowed to make namespaces. Ubuntu "
            "24.04 needs an AppArmor profile for bwrap, and Docker needs --privileged.\n"
            + ALTERNATIVES
        ) from None
    count = execution.stdout.strip()
    if not count:
        raise UserError(
            f"A confined program cannot start: {execution.stderr[-300:]!r}. Check that "
            "sandbox.memory_mb and sandbox.output_mb are within your own `ulimit -v` and `-f`."
        )
    if count != "3":
        raise UserError(
            "A model's programs cannot be confined: the limit on processes does not work here. "
            f"With a limit of 3, a program had {count}. Use Linux 5.14 or newer, as a "
            "user who is not the host's root under another name.\n" + ALTERNATIVES
        )


def python_tool(options: SandboxConfig) -> Callable[[str], str]:
    """Return the tool, whose docstring is part of the prompt. Only a call of it needs a sandbox."""

    def python(code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept between calls.

        Args:
            code: The whole program. It must print its result.
        """
        if not isinstance(code, str):
            raise ValueError("code must be text")
        execution = open_sandbox(options).run(code)
        if execution.limit is not None:
            raise ValueError(f"the program passed its {execution.limit} limit")
        output = (_shortened(execution.stdout) + _shortened(execution.stderr)).rstrip()
        return output or f"The program printed nothing, and exited with {execution.exit_status}."

    return python


def _shortened(text: str) -> str:
    """Keep both ends of a long text, since a result or an error is often the last line."""
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
