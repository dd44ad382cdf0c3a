"""A reply is trained only if the agent has received it."""

import json
import queue
import random
import select
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

import openai
import pytest

from rlhf.inference.engine import DecodeEngine
from rlhf.rollout.agents.session import _Session
from tests.agents.conftest import chat, client
from tests.helpers.byte_models import assistant, user


def send(base_url, api_key, messages):
    """Return a socket on which a call has been sent."""
    url, body = urlsplit(base_url), json.dumps({"messages": messages})
    connection = socket.create_connection((url.hostname, url.port))
    head = f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\nAuthorization: Bearer {api_key}\r\n\r\n{body}".encode())
    return connection


def trained_exchanges(episode):
    """Return the last question and the reply of each call that is trained."""
    calls = [call["messages"][-2:] for call in episode.transcript.calls]
    return [(question["content"], reply["content"]) for question, reply in calls]


def test_a_retry_gets_the_reply_that_its_first_attempt_began(play, monkeypatch):
    def agent_with(**options):
        def agent(base_url, api_key):
            create = client(base_url, api_key, **options).chat.completions.create
            create(model="any", messages=[user("a")])
            return 1

        return agent

    (patient,) = play(agent_with())
    has_given_up = threading.Event()
    decode = DecodeEngine._decode_burst
    monkeypatch.setattr(
        DecodeEngine, "_decode_burst", lambda *given: has_given_up.wait(30) and decode(*given)
    )
    monkeypatch.setattr(openai.OpenAI, "_sleep_for_retry", lambda *_, **__: has_given_up.set())
    (hasty,) = play(agent_with(timeout=0.2, max_retries=50), "env.max_turns=1")
    assert has_given_up.is_set()
    assert (hasty.tokens, hasty.score.extras) == (patient.tokens, patient.score.extras)


def test_a_retry_that_crosses_its_answer_is_trained_once(play):
    def agent(base_url, api_key):
        create = chat(base_url, api_key, messages=[user("a")])
        first, again = create(), create(extra_headers={"x-stainless-retry-count": "1"})
        return float(first.id == again.id != create().id)

    (episode,) = play(agent)
    assert (episode.reward, episode.score.extras["turns"]) == (1, 2)


def test_a_lost_reply_that_is_asked_for_again_comes_after_those_in_between(play):
    def agent(base_url, api_key):
        with send(base_url, api_key, [user("a")]) as connection:
            select.select([connection], [], [], 30)  # It hangs up with the answer unread.
        chat(base_url, api_key)(messages=[user("b")])
        chat(base_url, api_key)(messages=[user("a")])
        return 1

    (episode,) = play(agent)
    assert [question for question, _ in trained_exchanges(episode)] == ["b", "a"]


def test_a_hang_up_that_the_server_sees_together_with_the_answer_drops_it(play, monkeypatch):
    connections, has_hung_up = queue.SimpleQueue(), threading.Event()
    settle = _Session._settle

    def settle_while_the_server_is_busy(session, *given, **options):
        if has_hung_up.is_set():
            return settle(session, *given, **options)
        is_busy = threading.Event()
        loop = session._agent.server._loop
        loop.call_soon_threadsafe(lambda: (is_busy.set(), has_hung_up.wait(30)))
        is_busy.wait(30)
        was_sent = settle(session, *given, **options)
        connections.get().close()
        has_hung_up.set()
        return was_sent

    monkeypatch.setattr(_Session, "_settle", settle_while_the_server_is_busy)

    def agent(base_url, api_key):
        connections.put(send(base_url, api_key, [user("a")]))
        has_hung_up.wait(30)
        chat(base_url, api_key)(messages=[user("b")])
        return 1

    (episode,) = play(agent)
    assert [question for question, _ in trained_exchanges(episode)] == ["b"]


@pytest.mark.slow
def test_under_unreliable_clients_the_trained_replies_are_those_received(play, monkeypatch):
    decode, delays = DecodeEngine._decode_burst, random.Random(0)
    monkeypatch.setattr(
        DecodeEngine,
        "_decode_burst",
        lambda *given: time.sleep(delays.uniform(0, 0.01)) or decode(*given),
    )
    monkeypatch.setattr(openai.OpenAI, "_sleep_for_retry", lambda *_, **__: None)
    received, fates = {}, Counter()

    def agent(seed, base_url, api_key):
        rng, history, seen = random.Random(seed), [], []

        def ask(messages, **options):
            create = client(base_url, api_key, **options).chat.completions.create
            reply = create(model="any", messages=messages).choices[0].message.content
            seen.append((messages[-1]["content"], reply))
            history[:] = [*messages, assistant(reply)]

        ask([user("j")])
        for _ in range(8):
            messages = [*rng.choice([history[:4], []]), user(rng.choice("abc"))]
            fate = rng.choice(["times out", "retries", "hangs up", "does not read", "reads half"])
            fates[fate] += 1
            if fate in ("times out", "retries"):
                with suppress(openai.APITimeoutError):
                    retries = 3 * (fate == "retries")
                    ask(messages, timeout=rng.uniform(0.005, 0.12), max_retries=retries)
                continue
            with send(base_url, api_key, messages) as connection:
                select.select(
                    [connection], [], [], rng.uniform(0, 0.1) if fate == "hangs up" else 30
                )
                if fate == "reads half":
                    connection.recv(150)
            if rng.random() < 0.3:
                ask(messages)
        received[seed] = seen
        return seed % 2**20

    episodes = play(agent, "rollout.prompts=10")
    seen_by_reward = {seed % 2**20: seen for seed, seen in received.items()}
    for episode in episodes:
        assert sorted(trained_exchanges(episode)) == sorted(seen_by_reward[episode.reward])
    assert len(fates) == 5
    assert sum(episode.score.extras["lost_replies"] for episode in episodes) > 10
