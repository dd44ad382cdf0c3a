"""A reply's thought and its answer, in each family's markup."""

import pytest

from rlhf.data.chat import render_chat
from rlhf.data.thoughts import ReplyReader
from tests.data.test_chat_runs import options_for
from tests.helpers.byte_models import CHAT_TEMPLATE, assistant, byte_tokenizer, user
from tests.helpers.scripted import script_policy

CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
ANALYSIS = "<|channel|>analysis<|message|>maybe 3"
FINAL = "<|channel|>final<|message|>4"
IN_CHANNELS = f"{ANALYSIS}<|end|><|start|>assistant{FINAL}"
THINK = ["<think>", "</think>"]


def read(tokenizer, text, prompt="?"):
    return ReplyReader(tokenizer, {}).read(tokenizer.encode(prompt), tokenizer.encode(text))[:3]


@pytest.mark.parametrize(
    ("special", "prompt", "text", "thought", "answer"),
    [
        (CHANNELS, "?", IN_CHANNELS, "maybe 3", "4"),
        (CHANNELS, "?", FINAL, "", "4"),
        (CHANNELS, "?", ANALYSIS, "maybe 3", ""),
        (["<|channel>", "<channel|>"], "?", "<|channel>thought\nhm\n<channel|>4", "hm", "4"),
        (["<|channel>", "<channel|>"], "<|channel>thought\n<channel|>", "4", "", "4"),
        (["[THINK]", "[/THINK]"], "?", "[THINK]hm[/THINK]4", "hm", "4"),
        (THINK, "<think>\n", "hm</think>\n4", "hm", "4"),
        (THINK, "<think>\n", "cut off at 3", "cut off at 3", ""),
    ],
)
def test_a_thought_between_special_tokens_is_kept_out_of_the_text(
    special, prompt, text, thought, answer
):
    assert read(byte_tokenizer(special=special), text, prompt) == (answer, thought, answer)


@pytest.mark.parametrize(
    ("prompt", "text", "thought", "answer"),
    [
        ("?", " 4 \n", "", " 4 \n"),
        ("?", "<think>\nhm\n</think>\n\n4", "hm", "4"),
        ("<think>\n", "hm</think>4", "hm", "4"),
        ("<think>\n", "cut off", "cut off", ""),
        ("Use <think> tags.", "4", "", "4"),
    ],
)
def test_the_text_of_an_ordinary_model_is_left_as_it_is(prompt, text, thought, answer):
    assert read(byte_tokenizer(), text, prompt) == (text, thought, answer)


@pytest.mark.parametrize(
    ("prompt", "text", "reply"),
    [
        ("[assistant]<think>\n", "hm</think>4", ("<think>\nhm</think>4", "hm", "4")),
        ("[assistant]<think>\n", "cut off", ("<think>\ncut off", "cut off", "")),
        ("[assistant]<think>\n", "<think>hm</think>4", ("<think>hm</think>4", "hm", "4")),
        ("[assistant]<think>\n</think>", "4", ("4", "", "4")),
    ],
)
def test_a_thought_that_the_template_opens_has_both_its_tags(prompt, text, reply):
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("'[assistant]'", "'[assistant]<think>\n'"))
    assert read(tokenizer, text, prompt) == reply


def test_unlisted_markup_is_learnt_from_the_template():
    reply = "{{ 'self<go>' + m.thinking + '<over>' if m.thinking else '' }}user<go>{{ m.content }}"
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("{{ m.content }}", reply), ["<go>", "<over>"])
    assert read(tokenizer, "self<go>hm<over>user<go>4") == ("4", "hm", "4")
    assert read(tokenizer, "user<go>4") == ("4", "", "4")
    written = render_chat(tokenizer, [user("?"), assistant("4", reasoning_content="hm")])
    assert written.endswith("self<go>hm<over>user<go>4<end>")


REWARD = """
def score(completions, thoughts, final_answers):
    assert (completions[0], thoughts[0], final_answers[0]) == ({completion!r}, "maybe 3", "4")
    return [1.0] * len(completions)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "prompt", "completion"),
    [
        (IN_CHANNELS, "2+2?", "4"),
        (IN_CHANNELS, [user("2+2?")], [assistant("4", reasoning_content="maybe 3")]),
        ("<think>maybe 3</think>4", [user("2+2?")], [assistant("<think>maybe 3</think>4")]),
    ],
)
def test_a_reward_gets_the_thought_apart_from_the_answer(
    runs, tmp_path, monkeypatch, text, prompt, completion
):
    tokenizer = byte_tokenizer(special=CHANNELS)
    script_policy(monkeypatch, tokenizer, text + "<end>")
    (tmp_path / "reward.py").write_text(REWARD.format(completion=completion))
    run = runs.train(
        *options_for(tmp_path, tokenizer, [{"prompt": prompt}]),
        f"reward.function={tmp_path}/reward.py:score",
        "rollout.max_new_tokens=60",
    )
    assert run.column("reward/mean") == [1]
    assert "maybe 3" in run.samples[0].get("thought", run.samples[0]["response"])
