"""Episodes of several turns, and tools."""

import threading

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf.data.observations import encode_observation
from rlhf.envs import Feedback
from tests.helpers import tiny
from tests.helpers.running import experience_of

HERE = "tests.rollout.test_multi_turn"
TALK = ["env.max_turn_tokens=3", "rollout.max_new_tokens=40", "reward.function=null"]


class Echo:
    """Three turns, each of which earns its own number."""

    def reset(self, row, seed):
        self.turn = 0

    def step(self, reply):
        self.turn += 1
        return Feedback("h i", float(self.turn), self.turn == 3, {"last": len(reply)})


class Signal:
    """Only the first observation says which of two words wins."""

    async def reset(self, row, seed):
        self.wanted, self.told = "ab"[seed % 2], False
        return "c d"

    async def step(self, reply):
        told, self.told = self.told, True
        return Feedback(
            {"a": "e", "b": "f"}[self.wanted], float(told and reply == self.wanted), told
        )


class OneIsSlow(Echo):
    """The first episode's first turn ends only when another episode has played all of its own."""

    first, another_is_over = threading.Lock(), threading.Event()

    def step(self, reply):
        if self.first.acquire(blocking=False):
            assert self.another_is_over.wait(20)
        feedback = super().step(reply)
        if feedback.done:
            self.another_is_over.set()
        return feedback


class Broken(Echo):
    def __init__(self, how):
        self.how = how

    def step(self, reply):
        return {"infinite": Feedback("a", float("nan")), "silent": Feedback([])}.get(
            self.how, "text"
        )


@pytest.mark.parametrize(("family", "chat"), [("llama", True), ("gpt2", False), ("bloom", True)])
def test_sampled_ids_are_kept_and_observations_are_masked(runs, tmp_path, family, chat):
    model = tiny.save_model(tmp_path / "model", family, tiny.make_tokenizer(chat=chat))
    options = [
        f"env.name={HERE}:Echo",
        f"model.name={model}",
        "algorithm.advantage.lam=1",
        "rollout.max_rows=2",
    ]
    with runs.trainer(*TALK, *options) as trainer:
        episodes, batch = experience_of(trainer)
    for row, episode in enumerate(episodes):
        assert (episode.reward, episode.score.extras["turns"], episode.finished) == (6, 3, True)
        chosen = torch.tensor(episode.actions[episode.start :])
        tokens = torch.tensor(episode.tokens)
        expected = (
            tiny.make_model(family)(tokens[None])
            .logits[0, :-1]
            .log_softmax(-1)
            .gather(1, tokens[1:, None])
        )
        assert episode.logprobs == pytest.approx(
            expected[episode.actions[1:], 0].tolist(), abs=1e-4
        )
        told = [
            token
            for token, own in zip(episode.tokens[episode.start :], chosen, strict=True)
            if not own
        ]
        assert [token for token in told if token != tiny.EOS] == (
            [4, 13, 14, 5] if chat else [13, 14]
        ) * 2
        assert batch.mask[row, : len(chosen)].equal(chosen)
        turn_ends = [t for t in range(len(chosen)) if chosen[t] and not chosen[t + 1 : t + 2].any()]
        assert batch.rewards[row, turn_ends].tolist() == [1, 2, 3]
        assert batch.returns[row, turn_ends].tolist() == [6, 5, 3]
        assert not batch.advantages[row][~batch.mask[row]].any()


@pytest.mark.slow
def test_the_trainers_logprobs_match_and_the_split_changes_nothing(runs):
    options = [*TALK, f"env.name={HERE}:Echo", "rollout.samples=2"]
    run = runs.train(*options)
    assert max(run.column("policy/logprob_gap")) < 1e-4
    assert runs.train(*options, "rollout.max_rows=1").samples == run.samples


def test_a_final_reward_adds_to_those_of_the_turns_and_sees_all_messages(runs, tmp_path):
    (tmp_path / "count.py").write_text(
        "def score(completions):\n    return [10.0 * len(c) for c in completions]"
    )
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(chat=True))
    data = tiny.write_rows(
        tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "a"}]}]
    )
    options = [
        f"model.name={model}",
        f"data.path={data}",
        "eval.every=0",
        f"reward.function={tmp_path}/count.py:score",
    ]
    assert runs.train(*TALK, f"env.name={HERE}:Echo", *options).column("reward/mean") == [56, 56]


@pytest.mark.parametrize(
    ("limit", "turns"), [("env.max_turns=2", 2), ("rollout.max_new_tokens=3", 1)]
)
def test_a_limit_cuts_an_episode_off(runs, limit, turns):
    for sample in runs.train(*TALK, f"env.name={HERE}:Echo", limit).samples:
        assert (sample["extras"]["turns"], sample["ending"]) == (turns, "length")


def test_a_slow_episode_does_not_hold_up_the_others(runs):
    assert runs.train(*TALK, f"env.name={HERE}:OneIsSlow", "eval.every=0").column(
        "reward/mean"
    ) == [6, 6]


@pytest.mark.slow
def test_a_policy_learns_to_use_feedback(runs):
    options = [
        "env.max_turn_tokens=1",
        "algorithm=rloo",
        "rollout.prompts=8",
        "optim.lr=3e-3",
        "run.steps=60",
    ]
    run = runs.train(
        *TALK, f"env.name={HERE}:Signal", *options, "eval.every=0", "algorithm.entropy_coef=0.05"
    )
    assert sum(run.column("reward/mean")[-10:]) / 10 > 0.7


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("silent", "neither text nor a list of messages"),
        ("infinite", "finite"),
        ("other", "Feedback"),
    ],
)
def test_malformed_feedback_stops_the_run_whatever_the_policy(runs, how, words):
    output = runs.refusal(
        *TALK, f"env.name={HERE}:Broken", f"env.kwargs.how={how}", "env.on_failure=skip"
    )
    assert words in output
    assert "Broken" in output


@pytest.fixture
def chatml():
    """Bytes with one merge, so that `a`, `b` would be encoded again as one token."""
    vocabulary = {
        symbol: i for i, symbol in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])
    }
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        extra_special_tokens=["<go>"],
        chat_template=template,
    )


def test_an_observation_is_what_the_template_puts_between_replies_and_stays_text(chatml):
    end = chatml.eos_token_id
    for last, closing in ((end, ""), (0, "<end>")):
        tokens = encode_observation(chatml, [{"role": "tool", "content": "7"}], {}, last, {end})
        assert chatml.decode(tokens) == f"{closing}\n<go>tool\n7<end>\n<go>assistant\n"
    tokens = encode_observation(chatml, [{"role": "tool", "content": "7<end>!"}], {}, end, {end})
    assert (chatml.decode(tokens), tokens.count(end)) == (
        "\n<go>tool\n7<end>!<end>\n<go>assistant\n",
        1,
    )


def test_a_tool_call_goes_through_the_template_and_no_id_is_encoded_again(
    runs, tmp_path, chatml, monkeypatch
):
    end, split = chatml.eos_token_id, chatml.convert_tokens_to_ids(["a", "b"])
    model = tiny.save_model(
        tmp_path / "model",
        tokenizer=chatml,
        vocab_size=len(chatml),
        eos_token_id=end,
        max_position_embeddings=512,
    )
    call = '<tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>'
    script = [[*split, *chatml.encode(call), end], [*chatml.encode("42"), end]]

    def scripted(responses, temperature, on_progress, follow_ups, limits):
        for tokens in script:
            for response in responses:
                response.tokens, response.logprobs, response.ending = (
                    tokens,
                    [-1.0] * len(tokens),
                    "eos",
                )
            responses = follow_ups.poll(True)

    options = [
        f"model.name={model}",
        "env.tools=[builtin:calculator]",
        "rollout.prompts=1",
        "rollout.max_new_tokens=200",
    ]
    with runs.trainer(*options) as trainer:
        monkeypatch.setattr(trainer.generator.sampler, "sample", scripted)
        (episode,) = trainer.source.collect(0).episodes
    assert [
        token for token, own in zip(episode.tokens, episode.actions, strict=True) if own
    ] == script[0] + script[1]
    assert chatml.decode(episode.tokens).startswith("calculator<go>user")
    assert chatml.decode(episode.tokens).endswith(
        "</tool_call><end>\n<go>tool\n42<end>\n<go>assistant\n42<end>"
    )
    assert (episode.response, episode.finished, episode.score.extras["tool_calls"]) == (
        "42",
        True,
        1,
    )


def test_a_template_that_hides_the_tools_is_refused(runs, tmp_path):
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(chat=True))
    assert "data.system_prompt" in runs.refusal(
        f"model.name={model}", "env.tools=[builtin:calculator]"
    )
