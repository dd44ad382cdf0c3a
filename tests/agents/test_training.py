"""What is trained on when an agent plays the episodes."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import openai
import pytest
import requests
import torch

import rlhf
from rlhf import evaluate, report
from rlhf.algorithms import Advantage
from rlhf.inference.engine import DecodeEngine
from rlhf.rollout.agents import session
from tests.agents import toy as task
from tests.agents.conftest import AGENT, chat
from tests.helpers import launching, tiny
from tests.helpers.byte_models import assistant, user
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.running import (
    Run,
    experience_from,
    experience_of,
    provided,
    record_gradients,
    relative_error,
)

HERE = "tests.agents.test_training"
FORKING = [
    f"agent.function={HERE}:forking",
    "reward.function=null",
    "rollout.prompts=2",
    "rollout.samples=3",
    "rollout.max_new_tokens=4",
    "eval.every=0",
]


def asker(base_url, api_key):
    create = chat(base_url, api_key)
    return lambda *messages: create(messages=messages).choices[0].message.content


def forking(row, base_url, api_key):
    """Ask, consult a helper on some replies, and go on from the first reply in two ways."""
    ask = asker(base_url, api_key)
    question = user(row["prompt"])
    first = ask(question)
    replies = [first]
    if len(first) % 2:
        replies.append(ask(user(f"j {first} " + "i " * 30)))
    replies.append(ask(question, assistant(first), user("g")))
    replies.append(ask(question, assistant(first), user("<h>")))
    return sum(map(ord, " ".join(replies))) % 11 / 10


def stock_logprobs(model, episode):
    """Score each action in the first sequence that holds it, with an unpadded stock pass."""
    by_position = {}
    layout = episode.sequence_positions or [range(len(episode.tokens))]
    for positions, tokens in zip(layout, episode.sequences, strict=True):
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        for place, position in enumerate(positions):
            if episode.actions[position]:
                by_position.setdefault(position, logprobs[place - 1, tokens[place]])
    return torch.stack([by_position[position] for position in sorted(by_position)])


def test_a_continued_call_keeps_the_sampled_ids_and_a_rewritten_one_forks(play):
    def agent(row, base_url, api_key):
        ask = asker(base_url, api_key)
        question = user(row["prompt"])
        first = ask(question)
        second = ask(question, assistant(f" {first}\n"), user("g"))
        ask(question, assistant(f"{first} j"), user("g"), assistant(second), user("h"))
        return 0

    episodes = play(agent, "rollout.prompts=4")
    hidden = {tiny.PAD, tiny.BOS, 3, 4, 5}  # The agent never sees these, so it cannot send them.
    assert any(hidden & set(each.tokens[each.start : each.start + 3]) for each in episodes)
    for episode in episodes:
        assert [call["row"] for call in episode.transcript.calls] == [0, 0, 1]
        assert episode.score.extras == {"turns": 3, "forks": 1, "refusals": 0, "lost_replies": 0}
        expected = stock_logprobs(tiny.make_model(), episode)
        assert episode.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_forked_episode_counts_once_in_its_group_and_in_the_loss(runs, tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family, tiny.make_tokenizer(chat=True))
    options = ["algorithm=grpo", "algorithm.aggregation=seq_mean_token_mean", "kl.coef=0"]
    with runs.trainer(*FORKING, f"model.name={folder}", *options) as trainer:
        episodes, _ = experience_of(trainer)
        gradients = record_gradients(trainer)
        experience = experience_from(trainer, episodes, 0.0)
        assert trainer.updater.update(experience)["policy/logprob_gap"] < 1e-4
    assert {len(episode.sequence_positions) for episode in episodes} == {2, 3}

    model = tiny.make_model(family).double()
    rewards = torch.tensor([episode.reward for episode in episodes]).view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    means = torch.stack([stock_logprobs(model, episode).mean() for episode in episodes])
    (-advantages.flatten() * means).mean().backward()
    expected = {f"policy.{name}": weight.grad for name, weight in model.named_parameters()}
    assert relative_error(gradients[0], expected) < 1e-4


def test_returns_run_through_the_calls_in_their_order_with_the_kl_of_each(
    runs, chat_model, monkeypatch
):
    options = ["algorithm.advantage.lam=1", "kl.placement=reward", "kl.estimator=k1"]
    with runs.trainer(*FORKING, chat_model, *options) as trainer:
        episodes, _ = experience_of(trainer)
        one_a_token = lambda _, __, mask, ___: mask.float()  # noqa: E731
        monkeypatch.setattr("rlhf.core.experience.kl_estimate", one_a_token)
        batch = experience_from(trainer, episodes, 0.5).batch
    batch = batch.gather_padded()
    for row, episode in enumerate(episodes):
        expected = episode.reward - 0.5 * torch.arange(episode.length, 0, -1)
        torch.testing.assert_close(batch.returns[row, batch.mask[row]], expected, atol=1e-3, rtol=0)


class OneRowAnEpisode(Advantage):
    def __call__(self, batch):
        assert batch.groups.bincount().tolist()[-2:] == [3, 3]
        return batch.rewards.sum(-1, keepdim=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *([f"algorithm={name}"] for name in ("ppo", "gspo", "rebel", "remax", "apo", "gdpo")),
        ["algorithm=dapo", "reward.overlong_buffer=2"],
        ["algorithm=grpo", f"algorithm.advantage.name={HERE}:OneRowAnEpisode"],
        ["rollout.top_k=4", "update.minibatches=2", "update.microbatch_tokens=16"],
        ["rollout.max_staleness=1", "model.lora.rank=2"],
    ],
    ids=" ".join,
)
def test_other_features_train_on_forked_episodes(runs, chat_model, options):
    run = runs.train(*FORKING, chat_model, "run.steps=1", *options)
    (metrics,) = run.metrics
    assert metrics["policy/logprob_gap"] < 1e-4 < metrics["policy/grad_norm"]
    assert metrics["reward/forks"] >= 1


def test_calls_share_the_batch_and_their_order_changes_no_token(play, monkeypatch):
    batch_sizes = []
    decode = DecodeEngine._decode_burst

    def recording(engine, model, batch, chooser):
        batch_sizes.append(len(batch.slots))
        return decode(engine, model, batch, chooser)

    monkeypatch.setattr(DecodeEngine, "_decode_burst", recording)

    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        words = random.sample("abcc", 4)
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda word: (word, ask(user(word))), words))
        return sum(map(ord, str(sorted(replies))))

    def contents(episodes):
        return [(each.reward, sorted(each.sequences)) for each in episodes]

    episodes = play(agent, "rollout.prompts=3")
    assert max(batch_sizes) > 1
    assert contents(play(agent, "rollout.prompts=3", "env.concurrency=1")) == contents(episodes)
    assert all(len(set(map(tuple, episode.sequences))) == 4 for episode in episodes)


def test_parallel_calls_give_the_same_weights_in_every_run(runs, chat_model, monkeypatch):
    monkeypatch.setattr(session, "_TOGETHER_SECONDS", 0.4)  # The tests' machine may be busy.

    def agent(row, base_url, api_key):
        ask = asker(base_url, api_key)

        def helper(length):
            question = user(row["prompt"] + " a" * length)
            first = ask(question)
            time.sleep(random.uniform(0, 0.05))
            return ask(question, assistant(first), user("g"))

        with ThreadPoolExecutor(3) as pool:
            return sum(map(ord, "".join(pool.map(helper, (1, 2, 3))))) % 7

    with provided({"agent": agent}):
        options = [*AGENT, chat_model, "rollout.prompts=4", "run.steps=1"]
        first, second = runs.train(*options), runs.train(*options)
    assert first.samples == second.samples
    torch.testing.assert_close(first.tensors(), second.tensors(), rtol=0, atol=0)


def test_an_agents_reward_stands_and_none_leaves_it_to_the_run(toy, chat_model, tmp_path):
    async def agent(seed, base_url, api_key):
        client = task.ASYNC_CLIENT.with_options(base_url=base_url, api_key=api_key)
        await client.chat.completions.create(model="any", messages=[user("a")])
        return torch.tensor(3.0) if seed % 2 else None

    overrides = {"run.dir": tmp_path / "run", "run.steps": 1, "eval.every": 0}
    result = rlhf.fit(
        toy[0].removeprefix("+recipe="),
        overrides,
        model=chat_model.removeprefix("model.name="),
        agent=agent,
        reward=lambda completions: [7.0] * len(completions),
    )
    assert {sample["reward"] for sample in Run(result.path).samples} == {3, 7}


def test_a_reward_in_openrlhfs_form_reads_the_last_conversation(play):
    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        ask(user("a"))
        ask(user("j j j"))

    (episode,) = play(agent, f"reward.function={HERE}:after_the_prompt")
    assert episode.score.extras["forks"] == episode.reward == 1


def after_the_prompt(queries, prompts, labels):
    (query,), (prompt,) = queries, prompts
    assert prompt == "<bos> <user> j j j <eos> <assistant>"
    return {"rewards": [float(query.startswith(prompt) and query != prompt)]}


def raises(ask):
    ask(user("a"))
    raise KeyError("lost")


def hangs(ask):
    while True:
        time.sleep(0.01)


FAULTS = [
    (raises, "raised KeyError: 'lost', at"),
    (hangs, "gave no answer within env.timeout_seconds=0.5"),
    (lambda ask: 1.0, "returned without a reply"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), FAULTS, ids=["raises", "hangs", "silent"])
def test_a_failed_agent_follows_env_on_failure(runs, chat_model, fault, words):
    def agent(seed, base_url, api_key):
        ask = asker(base_url, api_key)
        return fault(ask) if seed % 2 else len(ask(user("b")))

    options = [*AGENT, chat_model, "run.steps=1", "env.timeout_seconds=0.5"]
    with provided({"agent": agent}):
        output = runs.refusal(*options)
        run = runs.train(*options, "env.on_failure=skip")
    assert f"agent.function=python:agent {words}" in output
    assert "env.on_failure=skip" in output
    (metrics,) = run.metrics
    assert 0 < metrics["reward/failures"] == metrics["reward/unscored"] < 5
    assert metrics["policy/logprob_gap"] < 1e-4


@pytest.mark.slow
def test_waiting_for_the_sampler_is_not_the_agents_time(play, monkeypatch):
    decode = DecodeEngine._decode_burst

    def slow(*arguments):
        time.sleep(0.6)
        return decode(*arguments)

    monkeypatch.setattr(DecodeEngine, "_decode_burst", slow)

    def agent(base_url, api_key):
        for word in "abc":
            asker(base_url, api_key)(user(word))
            time.sleep(0.2)
        return 1

    assert play(agent, "env.timeout_seconds=0.5", "rollout.max_new_tokens=2")[0].reward == 1


def ask_for_ever(base_url, api_key):
    while True:
        asker(base_url, api_key)(user("a"))


def wrapping_the_refusal(base_url, api_key):
    try:
        ask_for_ever(base_url, api_key)
    except openai.RateLimitError as error:
        raise ExceptionGroup("tasks", [error]) from None


def without_a_client(base_url, api_key):
    body, headers = {"messages": [user("a")]}, {"Authorization": f"Bearer {api_key}"}
    while True:
        requests.post(f"{base_url}/chat/completions", json=body, headers=headers).raise_for_status()


def test_an_agents_own_bug_after_its_limit_follows_env_on_failure(play):
    def agent(base_url, api_key):
        try:
            ask_for_ever(base_url, api_key)
        except openai.RateLimitError:
            return {}["typo"]

    with pytest.raises(rlhf.UserError, match="KeyError: 'typo'"):
        play(agent, "env.max_turns=2")


@pytest.mark.parametrize("agent", [ask_for_ever, wrapping_the_refusal, without_a_client])
def test_an_agent_that_runs_into_its_limit_is_cut_off(play, agent):
    (episode,) = play(agent, "env.max_turns=3")
    assert (episode.reward, episode.ending, episode.score.failures) == (0, "length", 0)
    assert episode.score.extras["turns"] == 3


def test_an_agent_that_shortens_a_history_which_is_too_long_is_not_cut_off(play):
    def agent(base_url, api_key):
        create = chat(base_url, api_key, max_tokens=1)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            create(messages=[user("a " * 200)])
        create(messages=[user("a")])
        return 1

    assert play(agent)[0].finished


def returns(value):
    return lambda base_url, api_key: [asker(base_url, api_key)(user("a")), value][1]


@pytest.mark.parametrize(
    ("agent", "option", "words"),
    [
        (lambda row: 0, "run.steps=1", "must take base_url and api_key"),
        (lambda base_url, api_key, client: 0, "run.steps=1", "needs the argument client"),
        (returns(0), "env.tools=[builtin:calculator]", "brings its own tools"),
        (returns(None), "env.on_failure=skip", "the run has none"),
        (returns("good"), "env.on_failure=skip", "Return a finite number"),
    ],
)
def test_a_mistake_is_named(runs, agent, option, words):
    with provided({"agent": agent}):
        assert words in runs.refusal(*AGENT, "rollout.prompts=1", option)


@pytest.mark.slow
def test_resume_evaluation_the_report_and_the_dry_run(runs, chat_model, capsys):
    options = [*FORKING, chat_model, "algorithm=grpo", "eval.every=2"]
    whole = runs.train(*options)
    runs.train(*options, "run.steps=1", name="resumed")
    resumed = runs.train(*options, name="resumed")
    train_samples = [[s for s in run.samples if s["split"] == "train"] for run in (whole, resumed)]
    assert train_samples[0] == train_samples[1]
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)
    other = f"agent.function={task.__name__}:with_the_client"
    assert "agent.function was" in runs.refusal(*options, other, name="resumed")
    assert "The agent is not run" in runs.train(*options, "run.dry=true").output

    assert evaluate.main([f"run.resume={whole.checkpoints[-1]}"]) == 0
    assert f"{whole.metrics[-1]['eval/reward']:.2f}"[:-1] in capsys.readouterr().out
    assert report.main([str(whole.path)]) == 0
    page = (whole.path / "report.html").read_text()
    assert "<b>Call 3, row 2</b>" in page
    assert "<b>user</b> &lt;h&gt;<br>" in page


@pytest.mark.slow
@pytest.mark.parametrize("option", ["parallel.mode=fsdp2", "parallel.context=2"])
def test_two_ranks_match_one(runs, chat_model, option):
    options = [*FORKING, chat_model, "rollout.prompts=3", "run.steps=1"]
    alone = runs.train(*options)
    arguments, path = runs.arguments(*options, option)
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    assert Run(path).samples == alone.samples
    for name in ("policy/grad_norm", "critic/loss"):
        assert Run(path).column(name) == pytest.approx(alone.column(name), rel=1e-3)
    learnt = [run.tensors()["ridge/gram"] for run in (Run(path), alone)]
    torch.testing.assert_close(*learnt, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_on_vllm_the_server_gets_the_sampled_ids(runs, chat_model):
    server = FakeVllm(chat_model.removeprefix("model.name="))
    try:
        run = runs.train(*FORKING, chat_model, f"vllm.urls=[{server.url}]", "optim.lr=2e-2")
    finally:
        server.stop()
    assert max(run.column("policy/logprob_gap")) < 1e-4
    assert min(run.column("reward/forks")) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["with_the_client", "with_a_framework"])
def test_an_unmodified_agent_learns(runs, tmp_path, agent):
    options = task.save_task(tmp_path / "model")
    run = runs.train(*options, f"agent.function={task.__name__}:{agent}", "run.steps=16")
    rewards = run.column("reward/mean")
    assert fmean(rewards[:2]) < 0.25 < 0.5 < fmean(rewards[-4:])
    assert max(run.column("policy/logprob_gap")) < 1e-4
    assert max(run.column("reward/forks")) == 0
