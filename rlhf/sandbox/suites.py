"""Read a row's tests in the forms that data sets have, and check a program against them."""

import hashlib
import json
import keyword
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from rlhf.sandbox import checker, link
from rlhf.sandbox.base import Sandbox
from rlhf.sandbox.python_tests import BadTests, describe_tests
from rlhf.usercode.failures import CallFailed

Verdict = Literal["passed", "failed", "time", "output"]  # The last two name a limit.

_CHECKER = f"""
import sys, types
sys.modules["{link.__name__}"] = types.ModuleType("link")
exec({Path(link.__file__).read_text()!r}, vars(sys.modules["{link.__name__}"]))
{Path(checker.__file__).read_text()}
"""
CHECKING_SCRIPT = _CHECKER + "main('check')"
TRYING_SCRIPT = _CHECKER + "main('try')"

# A contest's judge allows what follows, and LeetCode's also imports the usual names.
_CONTEST_RULES = """
import sys
sys.setrecursionlimit(50_000)
getattr(sys, "set_int_max_str_digits", int)(0)
"""
_USUAL_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, operator, re, string
from bisect import *
from functools import *
from heapq import *
from itertools import *
from math import *
from typing import *
from collections import *
del pow
"""
# A sandbox has no /proc, to which these two files would lead.
_STANDARD_STREAMS = """
import builtins, io
def open(file, *args, _open=open, **kwargs):
    descriptor = {"/dev/stdin": 0, "/dev/stdout": 1}.get(str(file))
    if descriptor is None:
        return _open(file, *args, **kwargs)
    return _open(descriptor, *args, **kwargs | {"closefd": False})
builtins.open = io.open = open
"""
# The calls are held as JSON, which has no tuples. APPS wraps some of their results in a list.
_CALLS = """
import json, math, solution
def plain(value):
    if isinstance(value, (tuple, list, dict)):
        return dict(value) if isinstance(value, dict) else list(value)
    return value.tolist()
def same(given, expected):
    if isinstance(expected, float) and isinstance(given, (int, float)):
        return math.isclose(given, expected, rel_tol=1e-6, abs_tol=1e-9)
    if isinstance(expected, list) and isinstance(given, list):
        return len(given) == len(expected) and all(map(same, given, expected))
    if isinstance(expected, dict) and isinstance(given, dict):
        return given.keys() == expected.keys() and all(same(given[k], expected[k]) for k in given)
    return given == expected
cases = json.loads({cases!r})
for arguments, expected in zip(cases["inputs"], cases["outputs"]):
    owner = solution.Solution() if hasattr(solution, "Solution") else solution
    result = json.loads(json.dumps(getattr(owner, {name!r})(*arguments), default=plain))
    assert same(result, expected) or ({may_be_wrapped} and same([result], expected))
"""
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?)", re.ASCII)
_ROUNDED_NUMBER = re.compile(r"\d\.\d{5}")
_FORMS = (
    "Tests are a list of assert statements, one text of Python with asserts, a list of "
    '{"input": TEXT, "output": TEXT}, or {"inputs": [TEXT], "outputs": [TEXT]}'
)


@dataclass(frozen=True)
class PythonTests:
    """Python code that uses what the program defines. pytest runs the tests that it holds.

    Attributes:
        job: What the checker is told. See `describe_tests`.
        needs_trial: Whether the code is the data's. Ours is known to run, and to need a program.
    """

    job: dict[str, Any]
    needs_trial: bool = True

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.job).encode()).hexdigest()[:24]

    @property
    def sign_of_program(self) -> str:
        """A pattern that tells a program for these tests from an example of its use."""
        names = "|".join(self.job["wanted"])
        return rf"\b(?:def|class) +(?:{names})\b|^(?:{names}) *[:=]"

    def check(self, program: str, sandbox: Sandbox) -> Verdict:
        job = self.job | {"program": program}
        execution = sandbox.run(CHECKING_SCRIPT, json.dumps(job))
        if execution.exit_status == checker.SHADOWED:
            # Its own `abs` could rig the tests, but may also be what they test. Both must pass.
            execution = sandbox.run(CHECKING_SCRIPT, json.dumps(job | {"lets_shadow": True}))
        if execution.exit_status == checker.UNUSABLE:
            reason = execution.stderr.strip().rpartition("\n")[2]
            failure = CallFailed(f"cannot run tests that {reason}: {job['tests'][:200]!r}")
            failure.is_final = True
            raise failure
        if execution.exit_status == checker.PASSED:
            return "passed"
        return execution.limit or "failed"


@dataclass(frozen=True)
class InputsAndOutputs:
    """Pairs of standard input and expected output. The expected output never leaves our process."""

    cases: list[tuple[str, str]]
    sign_of_program = r"\binput\b|stdin|open\(0"

    def check(self, program: str, sandbox: Sandbox) -> Verdict:
        script = f"exec({_CONTEST_RULES + _STANDARD_STREAMS!r}, {{}})\nexec({program!r})"
        is_rounded = any(_ROUNDED_NUMBER.search(expected) for _, expected in self.cases)
        for stdin, expected in self.cases:
            execution = sandbox.run(script, stdin)
            if execution.exit_status != 0 or not _same_output(
                execution.stdout, expected, is_rounded
            ):
                return execution.limit or "failed"
        return "passed"


Suite = PythonTests | InputsAndOutputs


def read_tests(
    tests: Any, entry_point: Any = None, setup: Any = None, metadata: Any = None
) -> Suite | None:
    """Return a row's tests, or None if nothing tests the program. Raise `BadTests` if unusable.

    Args:
        tests: The tests, perhaps spelt as JSON.
        entry_point: What a `check(candidate)` in the tests is called with.
        setup: Code to run before the tests.
        metadata: LiveCodeBench's, whose `func_name` is what its functional tests call.
    """
    spelling = tests if isinstance(tests, str) else None
    if spelling is not None:
        tests = _from_json(spelling) if spelling.strip() else None
    match tests:
        case None | []:
            return None
        case str():
            return _python([setup or "", tests], entry_point)
        case [*statements] if all(isinstance(statement, str) for statement in statements):
            return _python([setup or "", *statements], entry_point)
        case [*cases] if all(isinstance(case, dict) for case in cases):
            pairs = [(case.get("input"), case.get("output")) for case in cases]
            if any(case.get("testtype") == "functional" for case in cases):
                return _functional(pairs, metadata or cases[0].get("metadata"), entry_point)
            return _pairs(pairs)
        case {"inputs": [*inputs], "outputs": [*outputs]}:
            if len(inputs) != len(outputs):
                raise BadTests(f"have {len(inputs)} inputs and {len(outputs)} outputs")
            if not (name := tests.get("fn_name")) or not inputs:
                return _pairs(list(zip(inputs, outputs, strict=True)))
            if not all(isinstance(arguments, list) for arguments in inputs):
                raise BadTests(f"call {name}, so each of their inputs must be a list of arguments")
            return _calls(name, spelling or json.dumps(tests), may_be_wrapped=True)
    raise BadTests(f"have an unknown form. {_FORMS}")


def _from_json(text: Any) -> Any:
    """Return what a text spells in JSON, or else the text itself."""
    with suppress(TypeError, ValueError, RecursionError):
        # `int` refuses thousands of digits, and only the sandbox needs the numbers' values.
        return json.loads(text, parse_int=Decimal)
    return text


def _python(parts: list[Any], entry_point: Any) -> PythonTests | None:
    job = describe_tests("\n".join(map(str, parts)), str(entry_point) if entry_point else None)
    return None if job is None else PythonTests(job)


def _pairs(cases: list[tuple[Any, Any]]) -> InputsAndOutputs | None:
    if not cases:
        return None
    texts = [(_as_text(stdin), _as_text(stdout)) for stdin, stdout in cases]
    if not any(stdout.strip() for _, stdout in texts):
        raise BadTests("expect no output, and so let an empty program pass")
    return InputsAndOutputs(texts)


def _functional(cases: list[tuple[Any, Any]], metadata: Any, entry_point: Any) -> PythonTests:
    """Each line of an input is one argument, in JSON."""
    metadata = _from_json(metadata)
    name = (metadata.get("func_name") if isinstance(metadata, dict) else None) or entry_point
    if not name:
        raise BadTests("call a function that neither metadata.func_name nor entry_point names")
    inputs = [",".join(_as_text(lines).strip().split("\n")) for lines, _ in cases]
    outputs = [_as_text(output) for _, output in cases]
    spelling = f'{{"inputs": [[{"],[".join(inputs)}]], "outputs": [{",".join(outputs)}]}}'
    parsed = _from_json(spelling)
    if isinstance(parsed, str) or {len(values) for values in parsed.values()} != {len(cases)}:
        raise BadTests(f"call {name}, so each line of their inputs and outputs must be JSON")
    return _calls(name, spelling, may_be_wrapped=False)


def _calls(name: Any, spelling: str, may_be_wrapped: bool) -> PythonTests:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise BadTests(f"have {repr(name)[:60]} as fn_name, which is not a function's name")
    job = describe_tests(_CALLS.format(name=name, cases="", may_be_wrapped=False), None)
    assert job is not None
    job["tests"] = _CALLS.format(name=name, cases=spelling, may_be_wrapped=may_be_wrapped)
    # An imported name, such as `gcd`, must not stand in for the function that is asked for.
    job["prelude"] = f"{_CONTEST_RULES}{_USUAL_IMPORTS}globals().pop({name!r}, None)"
    return PythonTests(job | {"wanted": [name], "names": [], "shadows": []}, needs_trial=False)


def _as_text(value: Any) -> str:
    """Some rows of APPS hold a text as a list of its lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value) + "\n"
    if not isinstance(value, str):
        raise BadTests(f"have {repr(value)[:60]} as an input or an output. {_FORMS}")
    return value


def _same_output(given: str, expected: str, is_rounded: bool) -> bool:
    """Compare two outputs, apart from space at the ends of lines, and their decimals by value.

    If `is_rounded`, the row expects long decimals, and each may be off by a millionth.
    """
    given, expected = (
        "\n".join(line.rstrip() for line in text.rstrip().split("\n")) for text in (given, expected)
    )
    if given == expected:
        return True
    given_parts, expected_parts = _NUMBER.split(given), _NUMBER.split(expected)
    if given_parts[::2] != expected_parts[::2]:
        return False
    for number, wanted in zip(given_parts[1::2], expected_parts[1::2], strict=True):
        if number == wanted:
            continue
        if "." not in wanted and not (is_rounded and "." in number):
            return False
        tolerance = 1e-6 if is_rounded else 1e-14
        is_close = math.isclose(float(number), float(wanted), rel_tol=tolerance, abs_tol=tolerance)
        if not is_close or math.isinf(float(wanted)):
            return False
    return True
