"""What a whole run does with a chat template."""

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from tests.helpers import tiny
from tests.helpers.byte_models import (
    CHAT_TEMPLATE,
    assistant,
    byte_tokenizer,
    save_byte_model,
    user,
)
from tests.helpers.scripted import script_policy

SFT = ["stage=sft", "reward.function=null", "supervised.batch_size=1"]


def options_for(folder, tokenizer, rows, **changes):
    return [
        f"model.name={save_byte_model(folder / 'model', tokenizer, **changes)}",
        f"data.path={tiny.write_rows(folder / 'rows.jsonl', rows)}",
        "eval.every=0",
        "run.steps=1",
    ]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_response_stops_at_a_turn_end_that_is_no_eos(runs, tmp_path, monkeypatch, rank):
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("<end>", "<turn>"), ["<turn>"])
    script_policy(monkeypatch, tokenizer, "4<turn>junk and more junk")
    run = runs.train(
        *options_for(tmp_path, tokenizer, [{"prompt": "2+2?"}]), f"model.lora.rank={rank}"
    )
    assert {sample["response"] for sample in run.samples} == {"4"}
    assert "ends a reply with <turn>" in run.output
    assert GenerationConfig.from_pretrained(run.path / "final").eos_token_id == [256, 257]


@pytest.mark.slow
def test_a_dry_run_marks_the_trained_tokens_and_says_what_is_dropped(runs, tmp_path):
    rows = [{"messages": [user("2+2?"), assistant("4", reasoning_content="add")]}]
    options = [*options_for(tmp_path, byte_tokenizer(), rows), *SFT]
    assert "line 1: the chat template drops the reply's thought" in runs.refusal(*options)
    run = runs.train(*options, "run.dry=true", "data.strict=false")
    assert "[user]2+2?<end>[assistant][[4<end>]]" in run.output
    assert "rows.jsonl, line 1: the chat template drops the reply's thought" in run.output
    assert "leaves out or refuses: the last reply's reasoning_content" in run.output


@pytest.mark.slow
def test_a_template_from_the_config_is_used_and_exported(runs, tmp_path):
    (tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    rows = [{"messages": [user("a"), assistant("bc")]}]
    options = [*options_for(tmp_path, byte_tokenizer(template=None), rows), *SFT]
    assert "set data.chat_template" in runs.refusal(*options)

    options.append(f"data.chat_template={tmp_path}/chat.jinja")
    assert "[assistant][[bc<end>]]" in runs.train(*options, "run.dry=true").output
    run = runs.train(*options)
    assert AutoTokenizer.from_pretrained(run.path / "final").chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("result", ["''", "raise_exception('no tools')"])
def test_tools_are_refused_if_the_model_would_never_see_their_results(runs, tmp_path, result):
    template = CHAT_TEMPLATE.replace("m.content", f"{result} if m.role == 'tool' else m.content")
    options = options_for(tmp_path, byte_tokenizer(template), [{"prompt": "2+2?"}])
    output = runs.refusal(*options, "env.tools=[builtin:calculator]")
    assert "would not see the results of env.tools" in output


def test_a_token_that_the_model_has_no_embedding_for_is_refused(runs, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<plan>"])
    options = options_for(tmp_path, tokenizer, [{"prompt": "hi <plan>"}], vocab_size=257)
    assert "line 1: it holds the token <plan>" in runs.refusal(*options)


@pytest.mark.parametrize("size", [2, 7])
def test_a_model_with_a_tiny_vocabulary_trains(runs, tmp_path, size):
    words = {word: index for index, word in enumerate(["<end>", *"abcdef"][:size])}
    backend = Tokenizer(models.WordLevel(words, unk_token="a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    run = runs.train(*options_for(tmp_path, tokenizer, [{"prompt": "a"}], eos_token_id=0))
    assert run.column("step") == [1]
