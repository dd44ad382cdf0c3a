"""What the official client sees at an episode's address."""

import enum
import json
import os
import queue
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

import openai
import psutil
import pydantic
import pytest
import requests

from rlhf.rollout.agents.server import MAX_REQUEST_BYTES
from tests.agents import conftest
from tests.agents.conftest import chat
from tests.agents.toy import CLIENT, LOOK
from tests.data.reading import record_tokenized
from tests.helpers import tiny
from tests.helpers.byte_models import CHAT_TEMPLATE, byte_tokenizer, save_byte_model, user
from tests.helpers.scripted import script_policy

HELLO = [user("a b")]
CALL = 'Let me see. <tool_call>{"name":"look","arguments":{"b":1,"a":"x"}}</tool_call><end>'
SCRIPTED = ["rollout.max_new_tokens=200"]


def refusal(create, **parameters):
    return conftest.refusal(create, **{"messages": HELLO} | parameters)


def test_a_key_opens_only_its_own_address_and_ends_with_its_episode(play):
    accesses = []
    both_run = threading.Barrier(2, timeout=30)
    ports = queue.SimpleQueue()

    def agent(base_url, api_key):
        accesses.append((base_url, api_key))
        if len(accesses) <= 2:
            both_run.wait()
            other_url, other_key = next(each for each in accesses if each[1] != api_key)
            for access in [(base_url, other_key), (other_url, api_key), (base_url, "sk-guess")]:
                assert refusal(chat(*access)) == (401, "invalid_api_key", None)
            both_run.wait()
        else:
            statuses = [
                requests.get(
                    f"{url}/models", headers={"Authorization": f"Bearer {key}"}
                ).status_code
                for url, key in accesses[:2]
            ]
            assert 401 in statuses  # It began only because one of those had ended.
        port = urlsplit(base_url).port
        sockets = psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets if each.laddr.port == port} == {"127.0.0.1"}
        ports.put(port)
        chat(base_url, api_key)(messages=HELLO)
        return 1

    episodes = play(agent, "rollout.prompts=3", "env.concurrency=2")
    assert [episode.score.extras["turns"] for episode in episodes] == [1, 1, 1]
    assert len({key for _, key in accesses}) == 3
    assert all(url.endswith("/v1") for url, _ in accesses)
    port = ports.get()
    listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert port not in [each.laddr.port for each in listening]


def test_the_key_of_an_ended_episode_cannot_sample(play):
    accesses = []

    def agent(base_url, api_key):
        for ended in accesses:
            assert refusal(chat(*ended)) == (401, "invalid_api_key", None)
        accesses.append((base_url, api_key))
        chat(base_url, api_key)(messages=HELLO)
        return 1

    assert len(play(agent, "rollout.prompts=2", "env.concurrency=1")) == 2


def test_bad_requests_get_openais_errors_and_are_logged_but_not_trained(play, caplog):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    named = {"type": "function", "function": {"name": "look"}}
    cases = [
        ({"messages": []}, (400, "invalid_value", "messages")),
        ({"messages": [{"role": "king", "content": "a"}]}, (400, "invalid_value", "messages")),
        ({"messages": [user([image])]}, (400, "invalid_value", "messages")),
        ({"messages": [user("a " * 200)]}, (400, "context_length_exceeded", "messages")),
        ({"messages": [user("a" * MAX_REQUEST_BYTES)]}, (413, "request_too_large", None)),
        ({"max_tokens": 0}, (400, "invalid_value", "max_tokens")),
        ({"stop": [""]}, (400, "invalid_value", "stop")),
        ({"tools": [{"type": "web_search"}]}, (400, "invalid_value", "tools")),
        ({"tool_choice": named}, (400, "invalid_value", "tool_choice")),
        ({"tools": [LOOK]}, (400, "unsupported_parameter", "tools")),  # This template hides them.
        (
            {"extra_body": {"chat_template_kwargs": {"chat_template": "a"}}},
            (400, "unsupported_parameter", "chat_template_kwargs"),
        ),
        ({"extra_body": {"min_p": 0.1}}, (400, "unsupported_parameter", "min_p")),
    ]
    unsupported = {"n": 2, "logprobs": True, "presence_penalty": 1, "logit_bias": {"1": 5}}
    for name, value in unsupported.items():
        cases.append(({name: value}, (400, "unsupported_parameter", name)))

    def agent(base_url, api_key, model):
        create = chat(base_url, api_key)
        for parameters, expected in cases:
            assert refusal(create, **parameters) == expected
        headers = {"Authorization": f"Bearer {api_key}"}
        surrogate = json.dumps({"messages": [user("\ud800")]})
        for body in ("{", "[]", b"\xff", "[" * 10**5, surrogate):
            answer = requests.post(f"{base_url}/chat/completions", body, headers=headers)
            assert (answer.status_code, answer.json()["error"]["code"]) == (400, "invalid_value")
        client = CLIENT.with_options(base_url=base_url, api_key=api_key)
        with pytest.raises(openai.NotFoundError, match="chat/completions"):
            client.embeddings.create(model=model, input="a")
        assert [each.id for each in client.models.list()] == [model]
        assert client.models.retrieve("any/name").id == "any/name"
        create(messages=HELLO, n=1, presence_penalty=0, user="me", logprobs=None)
        assert refusal(create) == (429, "insufficient_quota", None)
        return 1

    (episode,) = play(agent, "env.max_turns=1")
    assert (episode.reward, episode.score.extras["turns"], episode.ending) == (1, 1, "length")
    assert episode.score.extras["refusals"] == len(cases) + 7
    assert caplog.text.count("got 400, invalid_value: messages") == 1
    assert "cannot honour min_p" in caplog.text


def test_a_request_of_megabytes_is_refused_before_it_is_tokenized(play, monkeypatch):
    tokenized = record_tokenized(monkeypatch)
    huge = user("a " * (MAX_REQUEST_BYTES // 2 - 500))

    def agent(base_url, api_key):
        create = chat(base_url, api_key)
        too_long = (400, "context_length_exceeded", "messages")
        assert refusal(create, messages=[huge]) == too_long
        reply = create(messages=HELLO).choices[0].message
        assert refusal(create, messages=[*HELLO, reply, huge]) == too_long
        return 1

    (episode,) = play(agent)
    assert (episode.reward, episode.score.extras["turns"]) == (1, 1)
    assert max(tokenized) < 20_000


def test_a_system_message_that_the_template_drops_is_refused(play, tmp_path):
    template = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    model = f"model.name={save_byte_model(tmp_path / 'model', byte_tokenizer(template))}"
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]

    def agent(base_url, api_key):
        create = chat(base_url, api_key)
        assert refusal(create, messages=messages) == (400, "invalid_value", "messages")
        create(messages=HELLO)
        return 1

    (episode,) = play(agent, model)
    assert episode.reward == 1


def test_calls_and_keys_do_not_go_through_a_proxy(play, monkeypatch):
    def agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key, timeout=5, max_retries=0) as client:
            client.chat.completions.create(model="any", messages=HELLO)
        return 1

    with socket.create_server(("127.0.0.1", 0)) as proxy:  # It never answers.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "inner.example")
        assert play(agent)[0].reward == 1
    assert os.environ["no_proxy"] == "inner.example,127.0.0.1"


def test_sampling_parameters_are_overridden_with_a_warning(play, caplog):
    def agent_with(**parameters):
        def agent(base_url, api_key):
            chat(base_url, api_key)(messages=HELLO, **parameters)
            return 0

        return agent

    (plain,) = play(agent_with())
    (greedy,) = play(agent_with(temperature=0, top_p=0.01))
    assert (greedy.tokens, greedy.logprobs) == (plain.tokens, plain.logprobs)
    assert "set temperature, which has no effect" in caplog.text


def test_a_call_sets_the_variables_of_the_chat_template(play, tmp_path):
    template = "{{ enable_thinking }},{{ reasoning_effort }},{{ mood }};" + CHAT_TEMPLATE
    tokenizer = byte_tokenizer(template)
    model = save_byte_model(tmp_path / "model", tokenizer)

    def agent(base_url, api_key):
        create = chat(base_url, api_key)
        reply = create(messages=HELLO, reasoning_effort="none").choices[0].message
        own = {"chat_template_kwargs": {"mood": "glad"}}
        create(messages=[*HELLO, reply, *HELLO], reasoning_effort="high", extra_body=own)
        return 1

    (episode,) = play(agent, f"model.name={model}", "+data.chat_template_kwargs.mood=sad")
    heads = [tokenizer.decode(each).partition(";")[0] for each in episode.sequences]
    assert heads == ["False,none,sad", "True,high,glad"]


def test_length_stop_strings_and_usage(play, byte_model, monkeypatch):
    script_policy(monkeypatch, byte_tokenizer(), "One. Two.<end>")

    def agent(base_url, api_key):
        create = chat(base_url, api_key, messages=HELLO)
        for parameters, expected in [
            ({}, ("One. Two.", "stop", 10)),
            ({"max_completion_tokens": 2}, ("On", "length", 2)),
            ({"stop": ". T"}, ("One", "stop", 6)),
        ]:
            completion = create(**parameters)
            (choice,) = completion.choices
            usage = completion.usage
            assert (
                choice.message.content,
                choice.finish_reason,
                usage.completion_tokens,
            ) == expected
            assert usage.prompt_tokens == len("[user]a b[assistant]") + 1
        return 0

    (episode,) = play(agent, byte_model, *SCRIPTED)
    assert (episode.length, episode.limited_length) == (18, 10)


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_call_that_comes_back_as_json_extends_its_row(
    play, byte_model, monkeypatch, streams
):
    tokenizer = byte_tokenizer()
    script_policy(monkeypatch, tokenizer, CALL, "Done.<end>")

    def agent(base_url, api_key):
        completions = CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions

        def ask(messages):
            request = {"model": "any", "messages": messages, "tools": [LOOK]}
            if not streams:
                return completions.create(**request).choices[0]
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                completion = stream.get_final_completion()
            assert completion.usage.completion_tokens > 0
            return completion.choices[0]

        choice = ask(HELLO)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        reply = choice.message.model_dump()
        (call,) = reply["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        call["function"]["arguments"] = json.dumps(arguments, sort_keys=True, indent=1)
        result = {"role": "tool", "tool_call_id": call["id"], "content": "<end>7"}
        return float(ask([*HELLO, reply, result]).message.content == "Done.")

    (episode,) = play(agent, byte_model, *SCRIPTED)
    assert (episode.reward, episode.sequence_positions) == (1, [])
    text = tokenizer.decode(episode.tokens)
    assert text.endswith(f"[user]a b<end>[assistant]{CALL}[tool]<end>7<end>[assistant]Done.<end>")
    assert episode.tokens.count(tokenizer.eos_token_id) == 4  # The result's is only text.
    sampled = [
        token for token, is_action in zip(episode.tokens, episode.actions, strict=True) if is_action
    ]
    assert tokenizer.decode(sampled) == f"{CALL}Done.<end>"


@pytest.mark.parametrize(
    ("written", "parameters", "num_calls"),
    [
        ("<tool_call>{oops</tool_call>", {}, 0),
        (CALL[:-5], {"tool_choice": "none"}, 0),
        (CALL[:-5] * 2, {}, 2),
        (CALL[:-5].replace('"x"', '"\\"</tool_call>"'), {}, 1),
        (CALL[:-5] * 2, {"parallel_tool_calls": False}, 1),
    ],
)
def test_which_calls_an_answer_holds(play, byte_model, monkeypatch, written, parameters, num_calls):
    script_policy(monkeypatch, byte_tokenizer(), f"{written}<end>")

    def agent(base_url, api_key):
        completion = chat(base_url, api_key)(messages=HELLO, tools=[LOOK], **parameters)
        message = completion.choices[0].message
        assert message.tool_calls or message.content == written
        return len({call.id for call in message.tool_calls or []})

    assert play(agent, byte_model, *SCRIPTED)[0].reward == num_calls


def test_a_familys_own_form_of_call_is_typed_by_the_requests_tools(play, tmp_path, monkeypatch):
    own_form = (
        "<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>"
    )
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("{{ call.function | tojson }}", own_form))
    model = save_byte_model(tmp_path / "model", tokenizer, max_position_embeddings=2048)

    class Point(pydantic.BaseModel):
        x: int

    class Look(pydantic.BaseModel):
        far: int
        to: Point
        via: list[Point] | None
        back: Point | None
        speed: enum.IntEnum("Speed", "SLOW FAST")
        name: enum.Enum("Name", {"ONE": "1"})
        free: Any

    arguments = {"far": 2, "to": {"x": 1}, "via": [], "back": {"x": 3}, "speed": 2, "free": [1]}
    texts = {key: json.dumps(value) for key, value in arguments.items()} | {"name": "1"}
    tags = "".join(f"<parameter={key}>{text}</parameter>" for key, text in texts.items())
    script_policy(monkeypatch, tokenizer, f"<function=Look>{tags}</function><end>")
    tool = openai.pydantic_function_tool(Look)

    def agent(base_url, api_key):
        message = chat(base_url, api_key)(messages=HELLO, tools=[tool]).choices[0].message
        assert message.content is None
        assert json.loads(message.tool_calls[0].function.arguments) == arguments | {"name": "1"}
        return 2

    assert play(agent, f"model.name={model}", "rollout.max_new_tokens=300")[0].reward == 2


def test_a_model_without_a_template_reads_the_messages_as_text(play, toy):
    def agent(base_url, api_key):
        create = chat(base_url, api_key)
        assert refusal(create, tools=[LOOK]) == (400, "unsupported_parameter", "tools")
        create(messages=[{"role": "system", "content": "c"}, *HELLO])
        return 0

    model = toy[0].removeprefix("+recipe=").replace("toy.yaml", "model")
    (episode,) = play(agent, f"model.name={model}")
    assert episode.tokens[: episode.start] == tiny.make_tokenizer().encode("c a b")
