"""Structured answers and forced calls: what is sampled, and what is trained."""

import json
import random

import jsonschema
import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf.config.schema import DataConfig
from rlhf.data.thoughts import ReplyReader
from rlhf.inference.sampling import Response
from rlhf.rollout.agents.codec import ChatCodec
from rlhf.rollout.agents.completions import Completion
from rlhf.rollout.agents.grammars import Grammars
from tests.agents.conftest import AGENT, chat, refusal
from tests.data.test_calls import FORMS, skip_without_python_calls
from tests.helpers import tiny
from tests.helpers.byte_models import CHAT_TEMPLATE, END, byte_tokenizer, save_byte_model, user
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.running import experience_from, policy_of, record_gradients, relative_error

WORDS = ["ab", "ac", "b", "cab"]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": WORDS}}}
PARAMETERS = {
    "$defs": {"Point": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}},
    "type": "object",
    "properties": {
        "loud": {"type": "boolean"},
        "text": {"type": "string"},
        "to": {"$ref": "#/$defs/Point"},
        "unit": {"enum": ["1", "km"]},
    },
    "required": ["text", "to"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "say", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "wait"}},
]
TAGS = ["<tool_call>", "</tool_call>", "</arg_value>", '<|"|>', "[ARGS]", "<|message|>"]


class Form:
    """A codec for a chat template, with no model."""

    def __init__(self, template, special=()):
        self.tokenizer = byte_tokenizer(template, special)
        self.reader = ReplyReader(self.tokenizer, {})
        grammars = Grammars(self.tokenizer, frozenset([END]), self.reader.markup, None)
        self.codec = ChatCodec(self.tokenizer, DataConfig(), frozenset([END]), grammars)

    def ask(self, **parameters):
        request = Completion(json.dumps({"messages": [user("?")]} | parameters).encode()).request
        prompt = self.codec.encode(request, [], 0, 10_000)
        return request, prompt, self.codec.matcher(request, prompt)

    def allows(self, text, **parameters):
        tokens, matcher = [*self.tokenizer.encode(text), END], self.ask(**parameters)[2]
        steps = enumerate(tokens)
        return all(token in allowed(matcher, tokens[:step]) for step, token in steps)

    def random_message(self, rng, **parameters):
        """Return the message of a random reply that the grammar allows."""
        request, prompt, matcher = self.ask(**parameters)
        tokens = []
        while END not in tokens:
            tokens.append(rng.choice(allowed(matcher, tokens)))
        reply = self.reader.read(prompt, tokens[:-1])
        return self.codec.to_message(request, Response(prompt, 0, ending="eos"), reply)

    def written(self, name, **arguments):
        calls = [{"function": {"name": name, "arguments": arguments}}]
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        text = self.tokenizer.apply_chat_template([message], tokenize=False)
        return text.removeprefix("[assistant]").removesuffix("<end>")


def allowed(matcher, tokens):
    bits = numpy.frombuffer(matcher.allowed_after(tokens), numpy.uint8)
    return numpy.unpackbits(bits, bitorder="little").nonzero()[0].tolist()


@pytest.mark.parametrize("special", [[], TAGS], ids=["plain tags", "special tags"])
@pytest.mark.parametrize("family", [*FORMS, "hermes", "llama"])
def test_a_forced_call_has_the_familys_form_and_fits_its_schema(family, special):
    if family == "lfm2":
        skip_without_python_calls()
    bare = "{{ call.function | tojson }}"
    spelling = (FORMS | {"hermes": f"<tool_call> {bare} </tool_call>", "llama": bare})[family]
    form = Form(CHAT_TEMPLATE.replace(bare, spelling), special)

    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "say"}}}
    assert form.allows(form.written("say", text='if a < "é":\n  b', to=[1, 2]), **forced)
    assert form.allows(
        form.written("say", loud=True, text="", to=[], unit="1").replace("True", "true"), **forced
    )
    for wrong in [form.written("say", text="a"), form.written("wait"), "Hello."]:
        assert not form.allows(wrong, **forced)

    optional = {"anyOf": [{"enum": ["km", "mi"]}, {"type": "null"}]}
    unions = {"properties": {"unit": optional, "any": {"type": ["string", "integer"]}}}
    forced["tools"] = [{"type": "function", "function": {"name": "say", "parameters": unions}}]
    assert form.allows(form.written("say", unit="mi", any="a b"), **forced)
    assert not form.allows(form.written("say", unit="yards"), **forced)

    # A random text would never meet its closing tag, so these calls have none that is free.
    closed = PARAMETERS | {"properties": PARAMETERS["properties"] | {"text": {"const": "a b"}}}
    tools = [{"type": "function", "function": {"name": "say", "parameters": closed}}, TOOLS[1]]
    rng, names = random.Random(0), set()
    while len(names) < 2:
        (call,) = form.random_message(rng, tools=tools, tool_choice="required")["tool_calls"]
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, {"say": closed, "wait": {"const": {}}}[name])
        names.add(name)


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("prompt_end", "right", "wrong"),
    [
        ("", ['"b"', '<think>a "b"</think>\n\n"b"'], ['a</think>"b"', '"d"', '"b" a']),
        ("<think>", ['a</think>"b"'], ['"b"', "a</think>b"]),
        ("<think></think>", ['"b"'], ['<think>a</think>"b"']),
    ],
)
def test_a_model_that_thinks_may_do_so_before_its_answer(special, prompt_end, right, wrong):
    template = CHAT_TEMPLATE.replace("'[assistant]'", f"'[assistant]{prompt_end}'")
    form = Form(template + "{# <think> #}", special)
    assert [text for text in right + wrong if form.allows(text, response_format=SCHEMA)] == right


def test_with_tools_and_a_schema_the_answer_is_a_call_or_json():
    form = Form(CHAT_TEMPLATE)
    texts = [form.written("wait"), '{"a": [1]}', "[1]", "Hello."]
    asked = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert [text for text in texts if form.allows(text, **asked)] == texts[:2]
    assert not form.allows(texts[0], tools=TOOLS, response_format=SCHEMA, tool_choice="none")


def free_then_structured(row, base_url, api_key):
    create = chat(base_url, api_key)
    messages = [user(row["prompt"])]
    messages += [create(messages=messages, max_tokens=2).choices[0].message, user("?")]
    answer = create(messages=messages, response_format=SCHEMA).choices[0].message.content
    return WORDS.index(json.loads(answer))


STRUCTURED = [
    *AGENT,
    f"agent.function={__name__}:free_then_structured",
    "rollout.prompts=2",
    "rollout.samples=3",
    "rollout.max_new_tokens=12",
]


def slow_distributions(model, episode, temperature):
    """Yield each action with the float64 log-probabilities of the tokens that were allowed."""
    tokenizer = byte_tokenizer()
    logits = model(torch.tensor([episode.tokens])).logits[0] / temperature
    start = len(episode.actions) - episode.actions[::-1].index(False)
    spaces = [tokenizer.encode(space) for space in " \n"]
    for position, token in enumerate(episode.tokens):
        if not episode.actions[position]:
            continue
        ids = list(range(logits.shape[1]))
        if position >= start:
            leads = [[], *spaces, *(first + second for first in spaces for second in spaces)]
            words = [[*tokenizer.encode(f'"{word}"'), END] for word in WORDS]
            said = episode.tokens[start:position]
            replies = [lead + word for lead in leads for word in words]
            ids = sorted({each[len(said)] for each in replies if each[: len(said)] == said})
        yield ids.index(token), logits[position - 1, ids].log_softmax(0)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Return another model, whose head has rows that stand for no token."""
    folder = tmp_path_factory.mktemp("teacher")
    return save_byte_model(folder, byte_tokenizer(), vocab_size=300, max_position_embeddings=1024)


@pytest.mark.parametrize("form", ["sampled", "full"])
def test_the_gradient_is_that_of_the_constrained_policy(runs, byte_model, teacher, form):
    options = [
        "algorithm=grpo",
        "algorithm.aggregation=seq_mean_token_mean",
        "algorithm.entropy_coef=0.3",
        "rollout.temperature=0.7",
        "kl.coef=0.1",
        f"teacher.name={teacher}",
        f"teacher.form={form}",
        "teacher.coef=0.5",
        *(["teacher.beta=1"] if form == "full" else []),
    ]
    with runs.trainer(*STRUCTURED, byte_model, *options) as trainer:
        trainer.generator.sampler.burst = 4  # as on a GPU
        policy_of(trainer).head_chunk_size = 5
        episodes = trainer.source.collect(0).samples
        gradients = record_gradients(trainer)
        experience = experience_from(trainer, episodes, 0.1)
        assert experience.metrics["kl/ref"] == 0
        assert trainer.updater.update(experience)["policy/logprob_gap"] < 1e-5

    names = (byte_model.removeprefix("model.name="), teacher)
    model, other = (AutoModelForCausalLM.from_pretrained(name).double() for name in names)
    if form == "full":
        other.lm_head.weight.data = other.lm_head.weight.data[: END + 1]
    rewards = torch.tensor([episode.reward for episode in episodes]).view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    assert advantages.any()
    for episode, advantage in zip(episodes, advantages.flatten(), strict=True):
        steps = (slow_distributions(each, episode, 0.7) for each in (model, other))
        for (place, ours), (_, theirs) in zip(*steps, strict=True):
            gaps = ours - theirs.detach()[: len(ours)]
            loss = -advantage * ours[place] + 0.3 * (ours.exp() * ours).sum()
            if form == "full":
                loss += 0.5 * (ours.exp() * gaps).sum()
            else:
                loss += 0.5 * gaps[place].detach() * ours[place]
            (loss / episode.length / len(episodes)).backward(retain_graph=True)
    expected = {f"policy.{name}": weight.grad for name, weight in model.named_parameters()}
    error = relative_error(gradients[0], expected)
    assert error < 1e-5


@pytest.mark.parametrize("case", ["top_k", "padded sampler", "teacher with another end"])
def test_a_grammar_goes_with_other_features(runs, byte_model, tmp_path, case):
    if case == "top_k":
        options = [byte_model, "rollout.top_k=3"]
    elif case == "padded sampler":
        folder = tiny.save_model(
            tmp_path / "model", "bloom", byte_tokenizer(), vocab_size=264, eos_token_id=END
        )
        options = [f"model.name={folder}"]
    else:
        other = save_byte_model(
            tmp_path / "other", byte_tokenizer(special=["<stop>"]), eos_token_id=END + 1
        )
        options = [byte_model, f"teacher.name={other}"]
    (metrics,) = runs.train(*STRUCTURED, *options, "run.steps=1").metrics
    assert metrics["policy/logprob_gap"] < 1e-4 < metrics["policy/grad_norm"] < 1e3
    assert abs(metrics.get("teacher/kl", 0)) < 5


def test_a_schema_that_cannot_be_enforced_is_refused(play, byte_model):
    def agent(base_url, api_key):
        create = chat(base_url, api_key, messages=[user("a")])
        for schema in ({"$ref": "#/nowhere"}, {"type": "integer", "minimum": 2, "maximum": 1}):
            asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            assert refusal(create, response_format=asked) == (
                400,
                "invalid_value",
                "response_format",
            )
        create()
        return 1

    assert play(agent, byte_model)[0].reward == 1


@pytest.mark.slow
def test_on_vllm_a_grammar_is_refused_with_the_reason(runs, byte_model):
    server = FakeVllm(byte_model.removeprefix("model.name="))
    try:
        output = runs.refusal(*STRUCTURED, byte_model, f"vllm.urls=[{server.url}]")
    finally:
        server.stop()
    assert "vLLM does not send those" in output
