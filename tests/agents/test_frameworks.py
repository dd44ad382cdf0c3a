"""Three frameworks train with their default settings. A tiny model stands in for a trained one."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.agents.conftest import AGENT, chat
from tests.helpers.byte_models import END, byte_tokenizer, save_byte_model, user

pytestmark = pytest.mark.slow

CALL = '<tool_call>{"name": "lamp_price", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Return a random model that leans to calling the tool, which is one token, and to ending."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([CALL])
    settings = {"max_position_embeddings": 2048, "tie_word_embeddings": False}
    folder = save_byte_model(tmp_path_factory.mktemp("caller"), tokenizer, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[END, END + 1], 0] = 6.5 / model.config.hidden_size**0.5
    model.save_pretrained(folder)
    return f"model.name={folder}"


@pytest.mark.parametrize("task", ["tools", "structure"])
@pytest.mark.parametrize("framework", ["sdk", "langchain", "pydantic"])
def test_a_framework_trains_with_only_its_address_and_key_changed(runs, caller, framework, task):
    run = runs.train(
        *AGENT,
        caller,
        f"agent.function=scripts.example_frameworks:{framework}_{task}",
        "rollout.prompts=4",
        "rollout.max_new_tokens=100",
        "run.steps=1",
    )
    (metrics,) = run.metrics
    assert metrics["policy/logprob_gap"] < 1e-4 < metrics["policy/grad_norm"]
    assert metrics["reward/refusals"] == metrics["reward/lost_replies"] == 0
    assert 0 < metrics["reward/mean"] < 1
    assert (metrics["reward/turns"] > 1) == (task == "tools")


@pytest.mark.parametrize("choice", [None, "0"])
def test_the_agents_sdk_records_no_trace_unless_the_user_asks(play, monkeypatch, choice):
    import agents

    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    if choice:
        monkeypatch.setitem(os.environ, "OPENAI_AGENTS_DISABLE_TRACING", choice)
    # A provider without processors sends nothing. It has read the variable before the run.
    provider = agents.tracing.provider.DefaultTraceProvider()
    monkeypatch.setattr(agents.tracing.setup, "GLOBAL_TRACE_PROVIDER", provider)
    assert not provider.is_disabled()

    def agent(base_url, api_key):
        chat(base_url, api_key)(messages=[user("a")])
        return float(agents.trace("episode").export() is not None)

    assert play(agent)[0].reward == bool(choice)
