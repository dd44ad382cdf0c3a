"""The ids that reach the sampler and the reward model, and where a response ends."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, GenerationConfig

from rlhf.data.chat import encode_chats
from tests.helpers import tiny
from tests.helpers.running import experience_of
from tests.helpers.tiny import BOS, EOS


def episodes_of(runs, *overrides):
    with runs.trainer("rollout.prompts=24", *overrides) as trainer:
        return trainer.source.collect(0).episodes


@pytest.fixture
def chat_model(tmp_path):
    return tiny.save_model(
        tmp_path / "chat", tokenizer=tiny.make_tokenizer(chat=True, pad="<eos>"), pad_token_id=EOS
    )


def test_the_sampler_gets_the_templates_ids_with_one_bos(runs, chat_model):
    options = [
        "data.chat_template_kwargs.think=true",
        "data.system_prompt=e",
        "data.template={prompt} f",
    ]
    for episode in episodes_of(runs, f"model.name={chat_model}", *options):
        words = f"<bos> <user> e <eos> <user> {episode.prompt} <eos> <assistant> j".split()
        assert episode.tokens[: episode.start] == [
            (tiny.SPECIAL + tiny.WORDS).index(word) for word in words
        ]
        assert episode.prompt.endswith(" f")


@pytest.mark.parametrize("template", ["{prompt}", "<bos> {prompt}"])
def test_plain_text_gets_one_bos(runs, template):
    assert all(
        e.tokens[0] == BOS != e.tokens[1] for e in episodes_of(runs, f"data.template={template}")
    )


def test_a_template_that_states_the_date_gives_the_same_prompt_every_day():
    tokenizer = tiny.make_tokenizer(["2026-01-01"])
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert encode_chats(tokenizer, [[{"role": "user", "content": ""}]]) == [[len(tiny.SPECIAL)]]


def test_only_the_response_decides_whether_it_finished(runs, chat_model):
    options = [
        "rollout.prompts=64",
        "rollout.max_new_tokens=3",
        "reward.unfinished_score=-5",
        "data.system_prompt=e",
    ]
    with runs.trainer(f"model.name={chat_model}", *options) as trainer:
        episodes, batch = experience_of(trainer)
    assert {e.finished for e in episodes if e.length == 3} == {True, False}
    assert (batch.rewards.sum(-1) == -5).tolist() == [
        episode.tokens[-1] != EOS for episode in episodes
    ]
    assert batch.mask.sum(-1).tolist() == [
        len(episode.tokens) - episode.start for episode in episodes
    ]


@pytest.mark.slow
def test_the_pad_id_changes_nothing(runs, tmp_path):
    same = tiny.save_model(
        tmp_path / "same", "gpt2", tiny.make_tokenizer(pad="<eos>"), pad_token_id=EOS
    )
    distinct = tiny.save_model(tmp_path / "distinct", "gpt2")
    runs.train(f"model.name={same}").assert_identical(runs.train(f"model.name={distinct}"))


def test_every_declared_eos_ends_a_response(runs, tmp_path):
    model = tiny.save_model(tmp_path / "model", eos_token_id=[EOS, 7])
    GenerationConfig(eos_token_id=[9]).save_pretrained(model)
    episodes = episodes_of(runs, f"model.name={model}", "rollout.samples=4")
    assert {episode.tokens[-1] for episode in episodes if episode.finished} == {EOS, 7, 9}
    assert not any({EOS, 7, 9} & set(episode.tokens[episode.start : -1]) for episode in episodes)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_checkpoints_sampling_defaults_are_ignored(runs, tmp_path, family):
    model = tiny.save_model(tmp_path / "model", family)
    expected = episodes_of(runs, f"model.name={model}")
    GenerationConfig(
        do_sample=True, top_k=1, temperature=0.01, repetition_penalty=1.5
    ).save_pretrained(model)
    assert episodes_of(runs, f"model.name={model}") == expected


@pytest.mark.parametrize(("labels", "label"), [(1, "null"), (3, "LABEL_2")])
@pytest.mark.parametrize("pad", ["<eos>", None])
def test_a_reward_model_scores_text_through_its_own_tokenizer_and_template(
    runs, tmp_path, chat_model, pad, labels, label
):
    tokenizer = tiny.make_tokenizer(list("gfedcba"), chat=True, pad=pad)
    settings = {"vocab_size": 13, "pad_token_id": tokenizer.pad_token_id, "num_labels": labels}
    folder = tiny.save_classifier(tmp_path / "rm", "gpt2", tokenizer, **settings)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    episodes = episodes_of(
        runs, f"model.name={chat_model}", f"reward.model={folder}", f"reward.label={label}"
    )
    for episode in episodes:
        messages = [
            {"role": "user", "content": episode.prompt},
            {"role": "assistant", "content": episode.response},
        ]
        tokens = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        assert tokens.count(BOS) == 1
        logits = model.score(model.base_model(torch.tensor([tokens])).last_hidden_state[0, -1])
        assert episode.reward == pytest.approx(
            (logits[0] if labels == 1 else logits.softmax(0)[2]).item(), abs=1e-5
        )


def test_a_reward_function_is_called_as_trl_calls_it(runs, tmp_path, chat_model):
    rows = [{"prompt": [{"role": "user", "content": "a b"}], "answer": "007", "level": 3}]
    (tmp_path / "reward.py").write_text("""
async def score(
    prompts, completions, completion_ids, answer, level, trainer_state, log_metric, **rest
):
    assert prompts[0] == [{"role": "user", "content": "a b"}] and answer == ["007"] * 24
    assert all(c[0]["role"] == "assistant" and "<eos>" not in c[0]["content"] for c in completions)
    log_metric("step", trainer_state.global_step)
    return [len(ids) * factor for ids, factor in zip(completion_ids, level)]
""")
    options = [
        f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        f"reward.function={tmp_path}/reward.py:score",
    ]
    for episode in episodes_of(runs, f"model.name={chat_model}", *options):
        assert (episode.reward, episode.score.extras) == (3 * episode.length, {"step": 0})
