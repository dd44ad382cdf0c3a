"""`builtin:code` against plain pytest, on generated files of tests.

`RLHF_CODE_ROUNDS=N` generates N files for each task, and `-s` shows the counts.
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from textwrap import indent
from typing import NamedTuple

import pytest

from rlhf.data.episode import Episode, Transcript
from tests.helpers.rewards import scores


class Task(NamedTuple):
    """`{a}` and `{b}` are random numbers. The program's `@` is each choice, the right one first."""

    lines: str
    program: str
    choices: tuple
    names: str = "f"
    is_refused: bool = False


PLUS = ("+", "-", "*")
ADD = "def f(a, b): return a @ b"
VECTOR = (
    """
from dataclasses import dataclass
@dataclass(order=True)
class V:
    x: int
    def __add__(self, other): return V(self.x @ other.x)
    def __mul__(self, n): return V(self.x * n)
""".replace("@dataclass(order=True)\n", "")
    + "V = dataclass(order=True)(V)"
)
TASKS = {
    "value": Task("assert f({a}, {b}) == {a} + {b}", ADD, PLUS),
    "float": Task("assert f({a} / 10, 0.2) == pytest.approx({a} / 10 + 0.2)", ADD, PLUS),
    "big integer": Task("assert f(10**5000, {a}) - {a} == 10**5000", ADD, PLUS),
    "raises": Task(
        "assert f({a}) == {a}\nwith pytest.raises(ValueError, match='low'):\n    f(-{b})",
        "def f(n):\n    if n < 0: @\n    return n",
        ("raise ValueError('too low')", "pass", "raise KeyError('low')"),
    ),
    "own error": Task(
        "with pytest.raises(Low) as caught:\n    f({a})\nassert caught.value.n == {a}",
        "class Low(ValueError):\n    def __init__(self, n): self.n = n\ndef f(n): raise @",
        ("Low(n)", "ValueError(n)", "Low(0)"),
        "f, Low",
    ),
    "exit": Task(
        "with pytest.raises(SystemExit) as caught:\n    f({a})\nassert caught.value.code == {a}",
        "import sys\ndef f(n): @",
        ("sys.exit(n)", "sys.exit(0)", "return n"),
    ),
    "shadowed builtin": Task(
        "assert f(0, 0) == 0 and pow({a}, 2) == {a} * {a}",
        "def f(a, b): return a + b\ndef pow(a, b): return a @ b",
        ("**", "+"),
        "f, pow",
    ),
    "captured output": Task(
        "with contextlib.redirect_stdout(io.StringIO()) as out:\n    f({a}, {b})\n"
        "assert out.getvalue() == str({a} + {b}) + '\\n'",
        "def f(a, b): print(a @ b)",
        PLUS,
    ),
    "patch": Task(
        "with mock.patch('random.random', return_value={a}) as draw:\n"
        "    assert f({b}) == {a} + {b}\ndraw.assert_called_once_with()\nassert f(0) < 1",
        "import random\ndef f(n): return random.random() @ n",
        PLUS,
    ),
    "patch of the program": Task(
        "with mock.patch('solution.g', return_value={a}):\n    assert f({b}) == {a} + {b}\n"
        "assert f(1) == 1",
        "def g(): return 0\ndef f(n): return g() @ n",
        PLUS,
    ),
    "patched input": Task(
        "with mock.patch('builtins.input', side_effect=['{a}', '{b}']):\n"
        "    with mock.patch('builtins.print') as show:\n        f()\n"
        "show.assert_called_with({a} + {b})",
        "def f(): print(int(input()) @ int(input()))",
        PLUS,
    ),
    "seed and variable": Task(
        "random.seed({a})\nwith mock.patch.dict(os.environ, N='{b}'):\n"
        "    assert f() == random.Random({a}).random() + {b}",
        "import os, random\ndef f(): return random.random() @ int(os.environ['N'])",
        PLUS,
    ),
    "isinstance": Task(
        "assert isinstance(f('ab' * {a}), collections.Counter) and f('aa')['a'] == 2",
        "from collections import Counter\ndef f(text): return @",
        ("Counter(text)", "dict(Counter(text))", "Counter(set(text))"),
    ),
    "class": Task(
        "assert V({a}) + V({b}) == V({a} + {b}) != 0\nassert type(V(1) * 2) is V and V(1) < V(2)",
        VECTOR,
        PLUS,
        "V",
    ),
    "named tuple": Task(
        "assert f({a}) == ({a}, {a} + 1) and f(1).y == 2 and isinstance(f(1), tuple)",
        "import collections\nP = collections.namedtuple('P', 'x y')\ndef f(n): return @",
        ("P(n, n + 1)", "(n, n + 1)", "P(n, 2)"),
    ),
    "generator": Task(
        "assert isinstance(f(1), types.GeneratorType) and list(f({a})) == list(range({a}))",
        "def f(n): return @",
        ("(i for i in range(n))", "list(range(n))", "(i + 1 for i in range(n))"),
    ),
    "date": Task(
        "assert f(datetime.date(2020, 1, {a})) == datetime.date(2020, 1, {a} + 1)",
        "from datetime import timedelta\ndef f(day): return day @ timedelta(1)",
        PLUS,
    ),
    "lambda": Task("assert f(lambda n: n * {a}) == {a} + 1", "def f(g): return g(1) @ 1", PLUS),
    "tests' own object": Task(
        "class Node:\n    value = {a}\nnode = Node()\nassert f(node) is node\n"
        "assert node.value == {a} + 1",
        "def f(node):\n    node.value @= 1\n    return node",
        PLUS,
    ),
    "copy": Task(
        "rows = [[{a}], [{b}]]\nf(rows)[0].append(0)\nassert f(rows) == rows == [[{a}], [{b}]]\n"
        "assert f(rows) is not rows",
        "def f(rows): return @",
        ("[row[:] for row in rows]", "rows[:]", "rows"),
    ),
    "kept list": Task(
        "log = []\nadd = f(log)\nadd({a})\nassert log == [{a}]\nlog.clear()\nassert add(1) == 1",
        "def f(log):\n    log = @\n    return lambda n: log.append(n) or len(log)",
        ("log", "log[:]"),
    ),
    "array": Task(
        "import numpy\na = numpy.ones({a})\nassert f(a) is True and a.sum() == 2 * {a}",
        "def f(a):\n    a += 1\n    return @",
        ("bool(a.all())", "a.all()"),
    ),
    "coroutine": Task(
        "import asyncio\nassert asyncio.run(f({a}, {b})) == {a} + {b}",
        "import asyncio\nasync def f(a, b): return await asyncio.sleep(0, a @ b)",
        PLUS,
    ),
    "swallowed failure": Task(
        "try:\n    assert f({a}, {b}) == {a} + {b}\nexcept AssertionError:\n    print('failed')",
        ADD,
        PLUS,
        is_refused=True,
    ),
    "missing package": Task(
        "assert f({a}, {b}) == {a} + {b}\nimport not_installed", ADD, PLUS, is_refused=True
    ),
}

HEADER = """\
import collections, contextlib, datetime, io, os, random, sys, types, unittest
from unittest import mock
"""
RUNNER = "if __name__ == '__main__':\n    try: test_it()\n    except AssertionError: print('no')\n"
MAIN = "def go():\n    pytest.main([__file__])\nif __name__ == '__main__':\n    go()\n"
FIRST = "def test_first():\n    assert True\n"
# What comes before the task's lines, their depth, and what follows them.
STYLES = {
    "function": ("def test_it():\n", 1, ""),
    "class": (FIRST + "class TestIt:\n    def test_it(self):\n", 2, ""),
    "parametrized": (FIRST + "@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n):\n", 1, ""),
    "fixture": ("@pytest.fixture\ndef done(tmp_path):\n", 1, "def test_it(done):\n    pass\n"),
    "inherited case": (
        "class A(unittest.TestCase):\n    def test_a(self): pass\n"
        "class B(A):\n    def test_b(self):\n",
        2,
        "if __name__ == '__main__':\n    unittest.main()\n",
    ),
    "hand-written runner": ("def test_it():\n", 1, RUNNER),
    "main in a helper": ("def test_it():\n", 1, MAIN),
    "check through a helper": ("def same():\n", 1, "def check(candidate):\n    same()\n"),
    "script": ("", 0, ""),
    "script that exits": ("", 0, "sys.exit(0)\n"),
}
# pytest finds no test in a script, so it is given one that runs the script.
AS_A_TEST = """
def test_script():
    try:
        exec({source!r}, {{}})
    except SystemExit as error:
        assert error.code == 0 and error.__traceback__.tb_next.tb_next is None
"""
PLAIN_PYTEST = """
import os, sys, asyncio, unittest.mock, pytest
for folder in sys.argv[1:]:
    if os.fork() == 0:
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(pytest.main(["-c", os.devnull, "--rootdir=.", "--tb=no", "--basetemp=tmp", "."]))
    print(os.wait()[1], flush=True)
"""


def generate(rng, task, style):
    """Return a row, and the file in which plain pytest is given its tests."""
    before, depth, after = STYLES[style]
    lines = task.lines.format(a=rng.randint(3, 9), b=rng.randint(10, 20))
    body = before + indent(lines, "    " * depth) + "\n" + after
    header = HEADER + "import pytest\n" * ("pytest" in body)
    imports = rng.choice([f"from solution import {task.names}\n", "from solution import *\n", ""])
    row = {"tests": header + imports + body, "entry_point": task.names.partition(",")[0]}
    source = header + (imports or "from solution import *\n") + body
    if "def check" in body:
        source += f"check({row['entry_point']})\n"
    return row, source if "def test" in body else AS_A_TEST.format(source=source)


def plain_verdicts(folder, cases):
    for number, (source, program) in enumerate(cases):
        (folder / str(number)).mkdir()
        (folder / str(number) / "test_solution.py").write_text(source)
        (folder / str(number) / "solution.py").write_text(program)
    command = [sys.executable, "-B", "-c", PLAIN_PYTEST, *map(str, range(len(cases)))]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, cwd=folder, env=variables, text=True)
    return [status == "0" for status in printed.split()]


@pytest.mark.slow
def test_a_program_gets_pytests_verdict_or_its_row_is_refused(sandbox, tmp_path):
    rng = random.Random(0)
    styles = rng.sample(list(STYLES), len(STYLES))
    cases = []
    for turn in range(int(os.environ.get("RLHF_CODE_ROUNDS", 1))):
        for number, (name, task) in enumerate(TASKS.items()):
            style = styles[(number + turn) % len(styles)]
            row, source = generate(rng, task, style)
            choices = (task.choices[0], rng.choice(task.choices[1:]))
            programs = [task.program.replace("@", choice) for choice in choices]
            for program in [*programs, ""]:
                cases.append((name, style, row, source, program, program == programs[0]))

    expected = plain_verdicts(tmp_path, [(source, program) for *_, source, program, _ in cases])
    episodes = [
        Episode([0, 0], [False, True], [0.0], transcript=Transcript(answer=case[4]))
        for case in cases
    ]
    # With `skip`, the rows that would refuse the run are those without a score.
    ours = scores("builtin:code", [case[2] for case in cases], episodes, on_failure="skip")

    counts = Counter()
    faults = []
    for case, passes, score in zip(cases, expected, ours, strict=True):
        name, style, row, _, program, is_right = case
        is_sound = score is None if TASKS[name].is_refused else score == passes == is_right
        if not is_sound:
            faults.append(f"{name}, {style}: {score}, pytest {passes}\n{row['tests']}\n{program}")
        outcome = "refused" if score is None else "agreed"
        counts.update([f"{outcome}", f"{outcome}: {style}", f"{outcome}: task {name}"])
    print(json.dumps(counts, indent=1, sort_keys=True))
    assert not faults, "\n\n".join(faults)
