"""The Responses API, as the official client sees it."""

import json
from functools import partial

import pytest
from openai.types.responses import Response

from tests.agents.conftest import client, refusal
from tests.helpers.byte_models import byte_tokenizer, user
from tests.helpers.scripted import script_policy

FIRST = '<think>Hm.</think>Wait. <tool_call>{"name":"look","arguments":{"a":1}}</tool_call><end>'
LAST = "<think>So.</think>Done.<end>"
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}, "strict": True}


@pytest.mark.parametrize("way", ["items", "previous_response_id", "references", "streamed"])
def test_thoughts_text_and_calls_come_as_items_and_extend_one_row(
    play, byte_model, monkeypatch, way
):
    tokenizer = byte_tokenizer()
    script_policy(monkeypatch, tokenizer, FIRST, LAST)

    def agent(base_url, api_key):
        responses = client(base_url, api_key).responses

        def ask(**request):
            request |= {"model": "any", "instructions": "Be brief.", "tools": [LOOK]}
            if way != "streamed":
                body = responses.with_raw_response.create(**request).text
                return Response.model_validate_json(body)
            with responses.stream(**request) as stream:
                events = [
                    type(each).model_validate(each.to_dict(warnings=False)) for each in stream
                ]
                response = stream.get_final_response()
            deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
            assert "".join(deltas) == response.output_text
            return response

        first = ask(input="a b")
        thought, text, call = first.output
        assert (thought.content[0].text, text.content[0].text) == ("Hm.", "Wait.")
        assert (call.name, json.loads(call.arguments)) == ("look", {"a": 1})
        assert first.usage.output_tokens == len(FIRST) - 4
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
        if way == "previous_response_id":
            last = ask(input=[result], previous_response_id=first.id)
        elif way == "references":
            references = [{"type": "item_reference", "id": item.id} for item in first.output]
            last = ask(input=[user("a b"), *references, result])
        else:
            last = ask(input=[user([{"type": "input_text", "text": "a b"}]), *first.output, result])
        return float((last.output_text, last.status) == ("Done.", "completed"))

    (episode,) = play(agent, byte_model, "rollout.max_new_tokens=200")
    assert (episode.reward, episode.sequence_positions) == (1, [])
    assert tokenizer.decode(episode.tokens).endswith(
        f"[system]Be brief.<end>[user]a b<end>[assistant]{FIRST}[tool]7<end>[assistant]{LAST}"
    )


def test_what_cannot_be_served_is_refused_and_a_response_belongs_to_its_episode(play):
    image = {"type": "input_image", "image_url": "data:,"}
    cases = [
        ({"input": []}, "invalid_value", "input"),
        ({"input": [{"type": "function_call"}]}, "invalid_value", "input"),
        ({"input": [{"type": "web_search_call"}]}, "unsupported_parameter", "input"),
        ({"input": [user([image])]}, "invalid_value", "messages"),
        ({"tools": [{"type": "web_search"}]}, "invalid_value", "tools"),
        ({"background": True}, "unsupported_parameter", "background"),
        ({"conversation": "a"}, "unsupported_parameter", "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "unsupported_parameter", "include"),
    ]

    def agent(base_url, api_key):
        create = partial(client(base_url, api_key).responses.create, model="any", input="a")
        for parameters, *expected in cases:
            assert refusal(create, **parameters) == (400, *expected)
        response = create(max_output_tokens=1, store=False, truncation="disabled")
        assert response.incomplete_details.reason == "max_output_tokens"
        elsewhere = {"previous_response_id": response.id}
        cases.append((elsewhere, "previous_response_not_found", "previous_response_id"))
        return 1

    episodes = play(agent, "rollout.prompts=2", "env.concurrency=1")
    assert [each.score.extras["refusals"] for each in episodes] == [8, 9]
