"""Tool calls, and the calculator."""

import json
import os
import sys
import time

import pytest

from rlhf.config.schema import Config, EnvConfig, SandboxConfig
from rlhf.envs.calculator import calculator
from rlhf.envs.tools import ToolUse
from rlhf.run.environments import EpisodeCode, tool_runner


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"name": "calculator", "parameters": {"expression": "1/0"}}, "Error: division by zero"),
        ({"name": "calculator", "arguments": '{"expression": "1+1"}'}, "2"),
        ({"name": "calculator", "arguments": {"x": 1}}, "Error: calculator() got an unexpected"),
        ({"name": "other", "arguments": {}}, "Error: there is no such tool"),
        ({"name": "exits", "arguments": {}}, "Error: it tried to exit with 0"),
        ({"name": "slow", "arguments": {}}, "Error: no result in 0.2 seconds"),
    ],
)
def test_a_tools_error_is_an_observation(call, result):
    functions = {"slow": lambda: time.sleep(3), "exits": lambda: sys.exit(0)}
    tools = ToolUse({"calculator": calculator, **functions}, 0.2)
    for reply in (json.dumps(call), f"Well. <tool_call>{json.dumps(call)}</tool_call>"):
        feedback = tools.step(reply)
        assert feedback.observation[0]["content"].startswith(result)
        assert not feedback.done
    assert (
        tools.step("<tool_call>{oops").observation[0]["content"].startswith("Error: a call is JSON")
    )
    assert tools.step('<think>No <tool_call> is needed.</think> {"name": "Ava"}').done


def test_the_calculator_is_exact_and_runs_nothing():
    sums = {
        "0.1 + 0.2": "0.3",
        "(3 + 4) * 2.5": "17.5",
        "-2 ** 10": "-1024",
        "1 / 3": "0.333333333333",
        "7 // 2": "3",
    }
    assert {text: calculator(text) for text in sums} == sums
    for text in (
        "9**9**9",
        "(2**1000)**1000",
        "2**0.5",
        "abs(1)",
        "'a' * 3",
        "1e999",
        "1" * 300,
        "1 << 9",
        "1,000",
        "",
    ):
        with pytest.raises(ValueError, match=r"\w"):
            calculator(text)


@pytest.mark.slow
def test_a_tool_in_a_worker_is_killed_when_it_overruns(tmp_path):
    source = "import os\ndef add_up(count):\n    return [sum(range(count)), os.getpid()]"
    (tmp_path / "tool.py").write_text(source)
    options = EnvConfig(tools=[f"{tmp_path}/tool.py:add_up"], timeout_seconds=0.5, processes=True)
    tools = tool_runner(EpisodeCode(Config(env=options)).tools, options, SandboxConfig()).create()

    def add_up(count):
        call = {"name": "add_up", "arguments": {"count": count}}
        return tools.step(json.dumps(call)).observation[0]["content"]

    total, first_worker = json.loads(add_up(5))
    assert total == 10
    assert first_worker != os.getpid()
    assert add_up("x") == "Error: 'str' object cannot be interpreted as an integer"
    assert add_up(10**15) == "Error: no result in 0.5 seconds"
    assert json.loads(add_up(5))[1] != first_worker
    with pytest.raises(ProcessLookupError):
        os.kill(first_worker, 0)
