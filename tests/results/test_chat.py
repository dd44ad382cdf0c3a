"""`rlhf chat` answers as the run's own evaluations did, before and after training."""

import io
import subprocess
import sys

import pytest

from rlhf.results.chat import open_conversations
from rlhf.results.stored import find_result
from tests.helpers import tiny
from tests.helpers.running import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def run(runs):
    model = tiny.save_model(runs.folder / "model", tokenizer=tiny.make_tokenizer(chat=True))
    prompting = ["data.system_prompt=h i", "data.template=g {prompt}"]
    return runs.train(f"model.name={model}", *prompting, "optim.lr=0.03", "model.lora.rank=2")


@pytest.mark.parametrize("form", ["run", "export"])
def test_both_models_reply_as_they_did_in_evaluation(run, command, monkeypatch, form):
    result = run.path
    if form == "export":
        result = run.path.parent / "out"
        command("export", run.path, result, "--merge")
    prompts = [row["prompt"] for row in tiny.toy_rows(29)[24:]]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(prompts)))
    lines = command("chat", result).splitlines()

    def replies(label):
        return [line.removeprefix(label) for line in lines if line.startswith(label)]

    def evaluated(step):
        rows = [row for row in run.samples if row["split"] == "eval" and row["step"] == step]
        return [row["response"] for row in rows]

    assert replies("before: ") == evaluated(0) != evaluated(2) == replies("after: ")


def test_a_conversation_is_remembered_and_one_too_long_does_not_end_it(run, command, monkeypatch):
    (conversation,) = open_conversations(find_result(run.path), False, 0.0, 3).values()
    replies = [conversation.reply("a"), conversation.reply("b")]
    contents = [message["content"] for message in conversation.history]
    assert contents == ["h i", "g a", replies[0], "b", replies[1]]

    monkeypatch.setattr("sys.stdin", io.StringIO("a " * 200 + "\nb\n"))
    output = command("chat", run.path, "--alone", "--temperature", "1")
    assert "do not fit in 128 tokens" in output
    assert output.count("after: ") == 2


def test_the_help_lists_the_commands_without_importing_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "rlhf"]
    process = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in process.stdout for name in ("train", "export", "chat"))
    assert " torch\n" not in process.stderr
