import os
from functools import partial

import openai
import pytest

from tests.agents.toy import CLIENT
from tests.helpers import tiny
from tests.helpers.byte_models import byte_tokenizer, save_byte_model
from tests.helpers.running import provided

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING_V2="false")

AGENT = ["agent.function=python:agent", "reward.function=null", "eval.every=0"]


def chat(base_url, api_key, **defaults):
    """Return the official client's `create` for an address."""
    return partial(client(base_url, api_key).chat.completions.create, model="any", **defaults)


def client(base_url, api_key, **options):
    return CLIENT.with_options(base_url=base_url, api_key=api_key, **options)


def refusal(create, **parameters):
    with pytest.raises(openai.APIStatusError) as caught:
        create(**parameters)
    error = caught.value
    return error.status_code, error.code, error.param


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return f"model.name={tiny.save_model(folder, tokenizer=tiny.make_tokenizer(chat=True))}"


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return f"model.name={save_byte_model(folder, byte_tokenizer(), max_position_embeddings=1024)}"


@pytest.fixture
def play(runs, chat_model):
    """Return the episodes of one rollout of an agent. By default that is a single one."""

    def play(agent, *options):
        options = [*AGENT, chat_model, "rollout.prompts=1", *options]
        with provided({"agent": agent}), runs.trainer(*options) as trainer:
            return trainer.source.collect(0).samples

    return play
