"""`builtin:code` and `builtin:python` in whole runs."""

import json
import random

import pytest

from rlhf.config.schema import SandboxConfig
from rlhf.envs.tasks.functions import list_functions, split_tasks
from rlhf.models.loading.loader import ModelLoader
from rlhf.rewards.code import extract_program
from rlhf.sandbox.opening import python_tool
from rlhf.sandbox.suites import read_tests
from tests.helpers import tiny
from tests.helpers.byte_models import assistant, byte_tokenizer, save_byte_model, user
from tests.helpers.scripted import script_policy

CODE = "reward.function=builtin:code"


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Return the overrides of a one-step run on some rows, in which the policy says `turns`."""

    def overrides(rows, *turns):
        tokenizer = byte_tokenizer()
        script_policy(monkeypatch, tokenizer, *[turn + "<end>" for turn in turns])
        model = save_byte_model(tmp_path / "bytes", tokenizer, max_position_embeddings=1024)
        return [
            f"model.name={model}",
            f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
            *(CODE, "run.steps=1", "eval.every=0", "update.minibatches=1"),
            *(f"rollout.prompts={len(rows)}", "rollout.max_new_tokens=200"),
        ]

    return overrides


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(ModelLoader, "load_policy", lambda *_, **__: pytest.fail("it was loaded"))


def rewards_by_name(run):
    return {sample["prompt"].split("|")[1]: sample["reward"] for sample in run.samples}


@pytest.mark.parametrize(
    ("answer", "program"),
    [
        ("    return 1\n", "    return 1\n"),
        ("Here:\n```python\na\n```\nIt prints:\n```\nb\n```", "a\n"),
        ("```py\na\n```\nBetter:\n```Python\nb\n```\n```sh\nc\n```", "b\n"),
        ("```\na\n```\nDone.", "a\n"),
        ("```python\ncut off", "cut off"),
        ("1. So:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("```python\ndef f(): 1\n```\nTry it:\n```python\nprint(f())\n```", "def f(): 1\n"),
        ("<answer>```python\na\n```</answer>", "a\n"),
        ("Here: ```python\na\n```", "a\n"),
        ("```python\na```", "a"),
        ("So ```python a = 1``` does it.", "a = 1"),
        ("```python\na = '```'\n```", "a = '```'\n"),
        ("a\n```", "a\n"),
        ("def f(): 1\n```\nThat is all.", "def f(): 1\n"),
    ],
)
def test_the_program_is_the_last_block_of_python(answer, program):
    assert extract_program(answer) == program


def test_an_example_with_functions_of_its_own_is_not_the_program():
    answer = "```python\n{}\n```\nTry it:\n```python\ndef demo(): f(1)\n```"
    for tests, program in [
        ("assert f(1)", "f = abs"),
        ([{"input": "1", "output": "1"}], "print(input())"),
    ]:
        sign = read_tests(tests).sign_of_program
        assert extract_program(answer.format(program), sign) == program + "\n"


@pytest.mark.slow
def test_each_response_is_scored_by_its_rows_tests(sandbox, runs, scripted):
    begun = [user("|begun|"), assistant("```python\ndef f(x):\n    return 9\ndef g():\n")]
    rows = [
        {"prompt": "|right|", "checks": ["assert f(2) == 4"], "head": "def f(x):\n"},
        {"prompt": "|wrong|", "checks": ["assert f(2) == 5"], "head": "def f(x):\n"},
        {"prompt": begun, "checks": ["assert f(2) == 9"], "head": ""},
        {"prompt": "|untested|"},
    ]
    columns = ["reward.kwargs.tests_column=checks", "reward.kwargs.prefix_column=head"]
    run = runs.train(*scripted(rows, "    return 2 * x"), *columns, "reward.on_failure=skip")
    assert rewards_by_name(run) == {"right": 1, "wrong": 0, "begun": 1, "untested": None}
    assert run.column("reward/pass_rate") == [pytest.approx(2 / 3)]
    assert "cannot judge 1 of 4 rows" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("where", ["env.processes=false", "env.processes=true"])
def test_the_policy_tries_a_program_and_then_answers(sandbox, runs, scripted, where):
    call = json.dumps({"name": "python", "arguments": {"code": "print(6 * 7)"}})
    answer = "<think>```python\nf = 0\n```</think>f = lambda: 42"
    rows = [{"prompt": "Find it.", "tests": "assert f() == 42"}]
    run = runs.train(*scripted(rows, call, answer), "env.tools=[builtin:python]", where)
    assert run.column("reward/mean") == [1]
    assert run.column("reward/tool_calls") == [1]
    assert '"content": "42"' in json.dumps(run.samples)


@pytest.mark.slow
def test_the_tool_shows_errors_and_both_ends_of_a_long_output(sandbox):
    python = python_tool(SandboxConfig())
    assert python("print(1); 1 / 0").startswith("1\nTraceback")
    assert python("x = 1") == "The program printed nothing, and exited with 0."
    output = python("print('a' + 'x' * 9999 + 'z')")
    assert (output[0], output[-1]) == ("a", "z")
    assert len(output) < 2100
    with pytest.raises(ValueError, match="passed its output limit"):
        python("print('x' * 2**24)")


@pytest.mark.slow
def test_a_server_that_breaks_down_stops_the_run(server, runs, scripted):
    works = server.answer
    server.answer = lambda body: works(body) if len(server.requests) <= 2 else (500, "broken")
    overrides = scripted([{"prompt": "a", "tests": "assert f()"}], "f = lambda: 1")
    message = runs.refusal(*overrides, f"sandbox.url={server.url}", "reward.retries=0")
    assert "It answered 500: 'broken'" in message


@pytest.mark.parametrize("use", [CODE, "env.tools=[builtin:python]"])
def test_without_bubblewrap_the_run_is_refused(runs, no_weights, monkeypatch, tmp_path, use):
    model = save_byte_model(tmp_path / "model", byte_tokenizer())
    monkeypatch.setenv("PATH", "")
    message = runs.refusal(use, f"model.name={model}")
    assert "apt-get install bubblewrap" in message
    assert "sandbox.unconfined=true" in message


@pytest.mark.slow
def test_where_namespaces_are_blocked_the_run_is_refused(runs, no_weights, tmp_path, monkeypatch):
    for name in ("bwrap", "setpriv"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2\nexit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    message = runs.refusal(CODE)
    assert "bwrap: No permissions" in message
    assert "allowed to make namespaces" in message


@pytest.mark.parametrize(
    ("tests", "overrides", "message"),
    [
        ("f(1)", [], "with the prompt 'b': its tests assert nothing"),
        (None, [], "with the prompt 'b': it has no tests in the column tests"),
        (
            "import not_there\nassert f()",
            ["eval.every=0"],
            "its tests import not_there, which is not installed",
        ),
        (None, ["reward.kwargs.tests_column=test"], "tests_column to one of: prompt, tests"),
        (None, ["reward.kwargs.prefix_column=head"], "has no text in the column head"),
        (None, ["reward.kwargs.timeout=3"], "is not an argument of builtin:code"),
        (None, ["reward.function=builtin:cod"], "builtin:code"),
        (None, ["sandbox.url=localhost"], "sandbox.url must be an address"),
        (
            None,
            ["sandbox.url=http://unused.invalid"],
            "sandbox.url or sandbox.unconfined, not both",
        ),
    ],
)
def test_a_mistake_is_refused_before_a_model_loads(
    runs, no_weights, tmp_path, tests, overrides, message
):
    rows = [{"prompt": "a", "tests": "assert f()"}, {"prompt": "b", "tests": tests}]
    data = f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
    assert message in runs.refusal(CODE, data, "sandbox.unconfined=true", *overrides)


def test_no_held_out_task_computes_what_a_training_task_does():
    tasks = split_tasks()
    rng = random.Random(0)
    lists = [rng.sample(range(-9, 10), 15) for _ in range(60)]

    def behaviours(split):
        return {repr([task.solve(nums) for nums in lists]) for task in tasks[split]}

    def kinds(split):
        return {(task.result, task.selection) for task in tasks[split]}

    assert not kinds("train") & kinds("test")
    assert not behaviours("train") & behaviours("test")


@pytest.mark.slow
def test_a_generated_task_is_passed_by_what_its_words_ask_for(sandbox):
    wanted = "the sum of the numbers in nums that are greater than 4."
    (row,) = [row for row in list_functions()["train"] if row["prompt"].endswith(wanted)]
    suite = read_tests(row["tests"])
    assert suite.check("f = lambda nums: sum(n for n in nums if n > 4)", sandbox) == "passed"
    assert suite.check("f = lambda nums: sum(n for n in nums if n >= 4)", sandbox) == "failed"
