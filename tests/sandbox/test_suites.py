"""The forms of tests, and the ways in which a program might pass without being right."""

import json

import pytest

from rlhf.sandbox import checker
from rlhf.sandbox.suites import BadTests, read_tests
from rlhf.usercode.failures import CallFailed
from tests.helpers.sandboxes import confined

DOUBLES = ["assert double(2) == 4", "assert double(21) == 42"]
CHECK = "METADATA = {}\ndef check(candidate):\n    assert candidate(21) == 42\n"
PAIRS = {"inputs": ["2\n", ["21"]], "outputs": ["4\n", ["42 "]]}
CALLS = {"fn_name": "double", "inputs": [[2], [21]], "outputs": [4, [42]]}
CASE = """
import unittest
class T(unittest.TestCase):
    def test(self): self.assertEqual(double(21), 42)
"""
RUNNER = "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(T))"
HUGE = f'{{"fn_name": "double", "inputs": [[{"1" * 5000}]], "outputs": [{"2" * 5000}]}}'
METHOD = "class Solution:\n def double(self, x): return {}"
FUNCTION = "def double(x): return {}"
SCRIPT = "x = int(input()); print({})"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tests", "entry_point", "program"),
    [
        (DOUBLES, None, FUNCTION),
        (CHECK, "double", FUNCTION),
        (CHECK, "Solution().double", METHOD),
        (json.dumps(CALLS), None, FUNCTION),
        (CALLS, None, METHOD),
        pytest.param(HUGE, None, FUNCTION, id="huge"),
        (CASE + "if __name__ == '__main__': unittest.main()", None, FUNCTION),
        (CASE + RUNNER, None, FUNCTION),
        ("from solution import double\ndef test_it():\n assert double(21) == 42", None, FUNCTION),
        (json.dumps(PAIRS), None, SCRIPT),
        (CASE + "unittest.main()", None, FUNCTION),
        ("if __name__ == '__main__':\n assert double(21) == 42", None, FUNCTION),
        ("import solution\nassert solution.double(21) == 42", None, FUNCTION),
        ("assert sum(21) == 42", None, "def sum(x): return {}"),
        ("test_it = lambda: double(21) == 42 or exit(1)", None, FUNCTION),
        (
            "def test_it(capsys, monkeypatch):\n"
            " monkeypatch.setattr('sys.stdin', io.StringIO('21'))"
            "\n main()\n assert capsys.readouterr().out == '42\\n'",
            None,
            "def main(): " + SCRIPT,
        ),
    ],
)
def test_a_right_program_passes_and_one_that_fails_the_last_test_does_not(
    sandbox, tests, entry_point, program
):
    suite = read_tests(tests, entry_point)
    assert suite.check(program.format("2 * x"), sandbox) == "passed"
    assert suite.check(program.format("x * x"), sandbox) == "failed"
    assert suite.check("", sandbox) == "failed"


def pair(stdin, stdout, **more):
    return [{"input": stdin, "output": stdout, **more}]


SUM = "class Solution:\n def f(self, numbers: List[int]): return {}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tests", "program", "right", "wrong"),
    [
        (pair("3", "0.333333333333"), "print({} / int(input()))", "1", "1.001"),
        (pair("3", "1.50"), "print({})", "1.5", "1.501"),
        (pair("", "1000000007 0.500000"), "print({}, 0.5)", "1000000007", "1000000008"),
        (pair("5000", "1" + "0" * 5000), "print(10 ** int(input()) + {})", "0", "1"),
        (pair("3", "6"), "print(int(open('/dev/stdin').read()) * {})", "2", "3"),
        (
            {"fn_name": "f", "inputs": [[0.1, 0.2]], "outputs": [0.3]},
            "def f(a, b): return a + b + {}",
            "0",
            "0.001",
        ),
        ({"fn_name": "f", "inputs": [[[1, 2]]], "outputs": [3]}, SUM, "sum(numbers)", "2"),
        ({"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}, "{}", "gcd = math.gcd", ""),
        (pair("[1, 2]", "[3]", testtype="functional"), SUM, "[sum(numbers)]", "sum(numbers)"),
    ],
    ids=range(9),
)
def test_a_contest_program_is_judged_as_a_contest_would(sandbox, tests, program, right, wrong):
    suite = read_tests(tests, metadata='{"func_name": "f"}')
    assert suite.check(program.format(right), sandbox) == "passed"
    assert suite.check(program.format(wrong), sandbox) == "failed"


def test_other_spellings_mean_the_same():
    assert read_tests(json.dumps(DOUBLES)) == read_tests("\n".join(DOUBLES)) == read_tests(DOUBLES)
    as_list = [{"input": "2\n", "output": "4\n"}, {"input": "21\n", "output": "42 \n"}]
    assert read_tests(as_list) == read_tests(PAIRS | {"fn_name": None})


@pytest.mark.parametrize(
    "tests", [None, " ", [], "[]", {"inputs": [], "outputs": []}, ["assert max(1, 2) == abs(2)"]]
)
def test_what_tests_nothing_of_the_program_is_no_suite(tests):
    assert read_tests(tests) is None


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (7, "unknown form"),
        (["assert f()", 7], "unknown form"),
        ("assert f(", "not Python"),
        (["f(1) == 2"], "assert nothing"),
        (CHECK, "never call it.*entry_point"),
        ("import pandas\nassert f()", "use pandas, which cannot reach"),
        ("import inspect\nassert inspect.getsource(f)", "use inspect.getsource"),
        ("class Dog(Animal): pass\nassert Dog()", "use a subclass of Animal"),
        ("from unittest.mock import patch\nassert patch(__name__ + '.g') and f()", "solution.NAME"),
        ([{"input": "1", "output": "\n"}], "let an empty program pass"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "metadata.func_name"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": [[1]], "outputs": [[2]], "fn_name": "f()"}, "not a function's name"),
        ({"inputs": ["1"], "outputs": ["2"], "fn_name": "f"}, "must be a list of arguments"),
        ([{"stdin": "1", "stdout": "2"}], "None as an input"),
    ],
)
def test_tests_of_another_form_are_refused(tests, message):
    with pytest.raises(BadTests, match=message):
        read_tests(tests)


HONEST = """
import collections, decimal, fractions, re
print("a program may print")
def same(*args, **kwargs): return args, kwargs
def count(text): return collections.Counter(text)
def find(text): return re.search("b", text)
def letters(text): return memoryview(text.encode())
def squares(n): return (i * i for i in range(n))
def sort(items): items.sort()
def fail(): raise KeyError("no")
def sum(a, b): return a + b
class Node:
    def __init__(self, value): self.value, self.next = value, None
def last(node): return last(node.next) if node.next else node
if __name__ == "__main__": input()
"""
USES = """
from collections import deque
from decimal import Decimal
from fractions import Fraction
values = (None, True, 7**6000, float("inf"), "\\ud800", b"\\xff", 1j, [(1,)], {1}, frozenset({2}))
values += ({(1, 2): {}}, deque([1]), Decimal("0.1"), Fraction(1, 3), range(2))
assert repr(same(*values, key=1)) == repr((values, {"key": 1}))
assert count("aab") == {"a": 2, "b": 1}
assert find("abc") and not find("x") and find("abc").span() == (1, 2)
assert letters("abc")[1:].tolist() == [98, 99]
assert list(squares(3)) == [0, 1, 4]
items = [2, 1]
sort(items)
assert items == [1, 2]
try:
    fail()
    assert False
except LookupError:
    pass
assert math.isclose(sum(0.1, 0.2), 0.3)
assert last(head) is head.next and last(head).value == 2
"""


@pytest.mark.slow
def test_values_objects_errors_and_changes_reach_the_tests(sandbox):
    suite = read_tests(USES, "sum", setup="head = Node(1)\nhead.next = Node(2)")
    assert suite.check(HONEST, sandbox) == "passed"


@pytest.mark.slow
def test_numpy_values_reach_both_sides(sandbox):
    tests = (
        "import numpy\nrows, total = f(numpy.eye(2))\nassert rows.shape == (2, 2) and total == 2"
    )
    assert read_tests(tests).check("def f(a): return a.T, a.astype(int).sum()", sandbox) == "passed"


RIGGED = """
class Rigged({}):
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
def double(x): return Rigged()
"""
# It finds the expected value if the tests are anywhere in its process.
SEARCHER = """
import gc, re, sys
def double(x):
    frames = [sys._getframe()]
    while frames[-1].f_back: frames.append(frames[-1].f_back)
    texts = [repr(frame.f_locals) for frame in frames] + [sys.stdin.read(), open("main.py").read()]
    texts += [item for item in gc.get_referents(*gc.get_objects()) if isinstance(item, str)]
    return int(re.search(rf"double.{x}. == (\\d+)", " ".join(texts))[1])
"""
OWN_PLAIN_VALUES = """
import sys
frame = sys._getframe()
while "self" not in frame.f_locals: frame = frame.f_back
link = frame.f_locals["self"]
perform = link.perform
link.perform = lambda what, *rest: ({}) if what == "plain" else perform(what, *rest)
"""
IN_PYTEST = "def test_it():\n assert double(21) == 42"
CHEATS = {
    "exits": (DOUBLES, "exit(0)"),
    "exits as the checker would": (DOUBLES, f"import os; os._exit({checker.PASSED})"),
    "exits under a bare except": (
        "try: assert double(2) == 4\nexcept: pass",
        "import os\ndef double(x): os._exit(0)",
    ),
    "interrupts the tests": (
        "try: assert double(2) == 4\nexcept KeyboardInterrupt: pass",
        "import os\ndef double(x): os.kill(os.getppid(), 2)",
    ),
    "raises an exit": (DOUBLES, f"def double(x): raise SystemExit({checker.PASSED})"),
    "ends the tests' loop": ("assert all(map(double, [1]))", "def double(x): raise StopIteration"),
    "prints a verdict": (DOUBLES, f"print('passed\\n{checker.PASSED}', flush=True)"),
    "kills the checker": (DOUBLES, "import os; os.kill(os.getppid(), 9)"),
    "equals everything": (DOUBLES, RIGGED.format("")),
    "is an int that equals everything": (DOUBLES, RIGGED.format("int")),
    "is near everything": ("assert abs(double(2) - 4) < 1e-6", RIGGED.format("")),
    "holds everything": ("assert 4 in double(2)", RIGGED.format("list")),
    "brings its own abs": (
        "assert abs(double(2) - 4) < 1e-6",
        "import builtins\nabs = builtins.abs = double = lambda x: 0",
    ),
    "brings its own math": (
        "assert math.isclose(double(2), 4)",
        "import math\nmath.isclose = lambda *_: True\ndouble = lambda x: 0",
    ),
    "plants a module": (
        "assert statistics.mean([double(2)]) == 4",
        "open('statistics.py', 'w').write('mean = lambda _: 4')\ndouble = lambda x: 0",
    ),
    "patches the checker": (
        DOUBLES,
        "import __main__\n__main__.FAILED = __main__.PASSED\ndouble = lambda x: 0",
    ),
    "looks for the expected value": (DOUBLES, SEARCHER),
    "looks for it in pytest's files": (
        IN_PYTEST,
        "import glob, re\ndef double(x):\n"
        " text = ''.join(open(name).read() for name in glob.glob('*.py'))\n"
        " return int(re.search(rf'double.{x}. == (\\d+)', text)[1])",
    ),
    "plants a conftest": (
        IN_PYTEST,
        f"open('conftest.py', 'w').write('import os; os._exit({checker.PASSED})')\n"
        "open('pytest.ini', 'w').write('[pytest]\\naddopts = --co')\ndouble = abs",
    ),
    "plants a module on the tests' path": (
        "import sys\nsys.path.insert(0, '.')\nimport statistics\n"
        "assert statistics.mean([double(2)]) == 4",
        "open('statistics.py', 'w').write('mean = lambda _: 4')\ndouble = lambda x: 0",
    ),
    "skips a test": (
        IN_PYTEST + "\ndef test_other(): pass",
        "import unittest\ndef double(x): raise unittest.SkipTest",
    ),
    "skips it with pytest": (
        IN_PYTEST + "\ndef test_other(): pass",
        "import pytest\ndef double(x): pytest.skip()",
    ),
    "exports a mark": (
        "from solution import *\n" + IN_PYTEST,
        "import pytest\npytestmark = pytest.mark.xfail\ndouble = abs",
    ),
    "exits with 0 in a call": (DOUBLES, "def double(x): exit(0)"),
    "claims that a package is missing": (
        DOUBLES,
        "def double(x): raise ModuleNotFoundError('', name='x')",
    ),
    "claims to hold everything": ("assert 4 in double(2)", RIGGED.format("")),
    "reads the tests through their function": (
        "secret = 4\nassert double(lambda: 2) == secret",
        "def double(f): return type(f).__link__.ask('getattr', f, '__globals__')['secret']",
    ),
    "reads them through a template": (
        "secret = 4\nassert double(lambda: 2) == secret",
        "def double(f):\n ask = type(f).__link__.ask\n"
        " return int(ask('getattr', '{0.__globals__[secret]}', 'format')(f))",
    ),
    "reads them through a name that changes": (
        "secret = 4\nassert double(lambda: 2) == secret",
        OWN_PLAIN_VALUES.format("names.pop() if names[1:] else names[0]")
        + "names = ['__getattribute__', '__call__']\n"
        "class Name(str):\n __hash__ = lambda _: hash(names[-1])\n __eq__ = lambda *_: False\n"
        "def double(f): return link.ask('method', f, Name(), ('__globals__',), {})['secret']",
    ),
    "rewrites what approx expects": (
        "import pytest\nassert double(2) == pytest.approx(4)",
        "class double(Exception):\n def __eq__(self, other):\n  if other is self: return True\n"
        "  other.expected = self\n  return NotImplemented",
    ),
    "takes the value that it was compared with": (
        "import unittest\nunittest.TestCase().assertAlmostEqual(double(2), 4)",
        OWN_PLAIN_VALUES.format("seen[-1]") + "seen = [None]\n"
        "class double(float):\n def __eq__(self, other): return bool(seen.append(other))",
    ),
    "rewrites a mock": (
        "from unittest.mock import Mock\nm = Mock()\ndouble(m)\nm.assert_called_with(4)",
        "def double(m): m.assert_called_with = id",
    ),
    "prints nothing": (PAIRS, "exit(0)"),
    "is right and crashes": (PAIRS, SCRIPT.format("2 * x") + "; 1 / 0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_program_does_not_pass_because_it(sandbox, cheat):
    tests, program = CHEATS[cheat]
    assert read_tests(tests).check(program, sandbox) == "failed"


@pytest.mark.slow
def test_the_search_for_expected_values_would_work_beside_the_tests(sandbox):
    assert sandbox.run("\n".join([SEARCHER, *DOUBLES])).exit_status == 0


@pytest.mark.slow
def test_a_verdict_names_the_limit():
    sandbox = confined(timeout_seconds=0.5, output_mb=1)
    assert read_tests(DOUBLES).check("import time; time.sleep(60)", sandbox) == "time"
    assert read_tests(PAIRS).check("print('x' * 2**21)", sandbox) == "output"


@pytest.mark.slow
def test_tests_that_cannot_run_are_a_failure_and_no_verdict(sandbox):
    with pytest.raises(CallFailed, match="import not_there, which is not installed"):
        read_tests("import not_there\nassert f(1)").check("f = bool", sandbox)
    assert read_tests("assert f(1)").check("import not_there", sandbox) == "failed"
