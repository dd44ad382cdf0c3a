"""The manual's examples, on the real libraries. Each test skips without its library."""

import re
import shlex
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest

import rlhf
from rlhf.config.keys import flatten
from tests.agents import toy
from tests.docs.test_examples import sections
from tests.helpers import tiny
from tests.helpers.running import Run

pytestmark = pytest.mark.slow

PAGE = sections("docs/environments.md")
SMALL = {"run.steps": 2, "rollout.prompts": 16, "eval.limit": 6, "wandb.mode": "disabled"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    tokenizer = tiny.make_tokenizer([*tiny.WORDS, "look", toy.CALL])
    tokenizer.chat_template = toy.TEMPLATE
    return tiny.save_model(tmp_path / "model", tokenizer=tokenizer, vocab_size=len(tokenizer))


def code_of(heading):
    return re.search(r"^```python.*?\n(.*?)^```$", PAGE[heading], re.M | re.S)[1]


def run_script(heading, model, **keys):
    """Run a section's script on the tiny model, and return its names and its run."""
    fit, results = rlhf.fit, []

    def small_fit(recipe, overrides=None, **arguments):
        changed = flatten(overrides or {}) | SMALL | keys
        results.append(fit(recipe, changed, **arguments | {"model": model}))

    names = {"__name__": "example"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rlhf, "fit", small_fit)
        exec(code_of(heading), names)
    return names, Run(results[0].path)


def test_a_task_of_reasoning_gym(model):
    pytest.importorskip("reasoning_gym")
    names, run = run_script("reasoning-gym", model)
    entries = [names["task"][index] for index in range(38)]
    for split, rows in (("eval", entries[:6] * 2), ("train", entries[6:])):
        asked = [row["prompt"] for row in run.samples if row["split"] == split]
        assert all(row["question"] in prompt for row, prompt in zip(rows, asked, strict=True))
    answer, metadata = entries[0]["answer"], entries[0]["metadata"]
    replies = [f"{answer} is", f"Not {answer}", ""]
    assert names["first_word"](replies, [answer] * 3, [metadata] * 3) == [1, 0, 0]


@pytest.fixture
def openenv_url():
    """Serve a game of two turns in 8 sessions. It pays the length of the last reply, and 1."""
    server = pytest.importorskip("openenv.core.env_server")
    import uvicorn

    class Move(server.Action):
        message: str

    class View(server.Observation):
        text: str

    class Game(server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = server.State()

        def reset(self, seed):
            self.turns = 0
            return View(text=" ".join(tiny.WORDS[int(digit)] for digit in str(seed)))

        def step(self, action):
            self.turns += 1
            if self.turns == 1:
                return View(text="b")
            return View(text="", reward=1 + len(action.message), done=True)

    app = server.create_fastapi_app(Game, Move, View, max_concurrent_envs=8)
    web = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        web.should_exit = True
        thread.join()


def test_an_openenv_server_with_eight_sessions(runs, model, openenv_url):
    Path("remote.py").write_text(code_of("OpenEnv"))
    command = re.search(r"^rlhf train (.*?)^```", PAGE["OpenEnv"], re.M | re.S)[1]
    runs.toy = shlex.split(
        command.replace("http://127.0.0.1:8000", openenv_url).replace("\\\n", "")
    )
    runs.toy[0] = f"model.name={model}"
    keys = [f"{key}={value}" for key, value in SMALL.items()]
    keys += ["rollout.max_new_tokens=20", "env.max_turn_tokens=3"]
    run = runs.train(*keys)
    assert run.column("reward/turns") == [2, 2]
    assert all(row["reward"] == 1 + len(row["response"]) for row in run.samples)
    assert len({row["prompt"] for row in run.samples}) == 2 * 16 + 6
    assert max(run.column("policy/logprob_gap")) < 1e-3
    runs.toy.remove("env.max_open=8")
    assert "CAPACITY_REACHED" in runs.refusal(*keys)


def install_environment(monkeypatch, kind):
    """Offer `my-environment`, which pays the number of messages after the prompt."""
    vf = pytest.importorskip("verifiers")

    def look() -> str:
        """Tell a letter."""
        return "b"

    def messages(completion, answer, info):
        return len(completion) + int(answer) + info["bonus"]

    class Talk(vf.MultiTurnEnv):
        async def env_response(self, messages, state, **_):
            if kind == "broken":
                raise vf.InfraError("the game is down")
            return [vf.UserMessage(content="b")]

    rows = [
        {"question": row["prompt"], "answer": "10", "info": {"bonus": 100}}
        for row in tiny.toy_rows(60)
    ]
    parts = {"dataset": datasets.Dataset.from_list(rows), "rubric": vf.Rubric([messages])}
    makers = {
        "single": lambda: vf.SingleTurnEnv(**parts),
        "tools": lambda: vf.ToolEnv([look], max_turns=2, **parts),
    }
    load = makers.get(kind, lambda: Talk(max_turns=2, **parts))
    monkeypatch.setattr("signal.signal", lambda *_: None)  # It would keep the tests' Ctrl-C.
    monkeypatch.setitem(sys.modules, "my_environment", SimpleNamespace(load_environment=load))


@pytest.mark.parametrize(("kind", "length"), [("single", 1), ("turns", 3), ("tools", 3)])
def test_an_environment_of_verifiers(model, monkeypatch, kind, length):
    install_environment(monkeypatch, kind)
    keys = {"rollout.max_new_tokens": 6, "rollout.stop": ["</tool_call>"]}
    _, run = run_script("verifiers", model, **keys)
    rewards = {row["reward"] for row in run.samples}
    assert max(rewards) == 110 + length
    assert min(rewards) >= 110  # An empty reply ends its episode, and is scored.
    assert max(run.column("policy/logprob_gap")) < 1e-3
    assert not any(run.column("reward/forks"))


def test_a_broken_environment_of_verifiers_is_not_trained_on(model, monkeypatch):
    install_environment(monkeypatch, "broken")
    with pytest.raises(rlhf.UserError, match="the game is down"):
        run_script("verifiers", model, **{"rollout.max_new_tokens": 4})
