"""Tool calls in each family's own form."""

# ruff: noqa: RUF001 (DeepSeek's tokens are spelt with full-width bars)

import pytest

from rlhf.config.schema import DataConfig
from rlhf.data.calls import CALL_FORMS, find_call_parser
from rlhf.envs.calls import ToolCall
from rlhf.envs.tools import ToolUse, describe_tools
from rlhf.errors import UserError
from rlhf.utils.versions import has_transformers
from tests.data.test_chat_runs import options_for
from tests.helpers.byte_models import CHAT_TEMPLATE, END, byte_tokenizer
from tests.helpers.scripted import script_policy

NAME = "{{ call.function.name }}"
JSON = "{{ call.function.arguments | tojson }}"


def each_argument(text, separator=""):
    loop = "{% for k, v in call.function.arguments.items() %}"
    return f"{loop}{text}{{{{ '' if loop.last else '{separator}' }}}}{{% endfor %}}"


XML = each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>")
GLM = each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
INVOKE = each_argument('<parameter name="{{ k }}">{{ v }}</parameter>')
GEMMA = each_argument("{{ k }}:{{ '<|\"|>' + v + '<|\"|>' if v is string else v }}", ",")
PYTHON = each_argument("{{ k }}={{ v | tojson }}", ", ")
FORMS = {
    "qwen3.5": f"<tool_call><function={NAME}>{XML}</function></tool_call>",
    "glm": f"<tool_call>{NAME}{GLM}</tool_call>",
    "minimax": f'<invoke name="{NAME}">{INVOKE}</invoke>',
    "gemma4": f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{GEMMA}}}<tool_call|>",
    "gpt-oss": f"<|channel|>commentary to=functions.{NAME} <|constrain|>json"
    f"<|message|>{JSON}<|call|>",
    "mistral": f"[TOOL_CALLS]{NAME}[ARGS]{JSON}",
    "mistral-7b": "[TOOL_CALLS] [{{ call.function | tojson }}]",
    "deepseek": f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
    "kimi": f"<|tool_call_begin|>functions.{NAME}:0"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
    "lfm2": f"<|tool_call_start|>[{NAME}({PYTHON})]<|tool_call_end|>",
    "phi4": "<|tool_call|>[{{ call.function | tojson }}]<|/tool_call|>",
    "command": f'<|START_ACTION|>[{{"tool_name": "{NAME}", "parameters": {JSON}}}]<|END_ACTION|>',
    "olmo3": f"<function_calls>{NAME}({PYTHON})</function_calls>",
}
UNKNOWN_FORM = f"RUN {NAME} WITH {JSON};"


def repeat(text: str, times: int, where: list[int]):
    """Repeat a text.

    Args:
        text: The text.
        times: How often.
        where: Not used.
    """
    return text * times


def tokenizer_for(form, special=()):
    return byte_tokenizer(CHAT_TEMPLATE.replace("{{ call.function | tojson }}", form), special)


def parser_for(tokenizer):
    data = DataConfig(chat_template_kwargs={"tools": describe_tools({"repeat": repeat})})
    return find_call_parser(tokenizer, data, {END})


def written(tokenizer, *calls):
    functions = [{"function": {"name": name, "arguments": args}} for name, args, _ in calls]
    message = {"role": "assistant", "content": "So: ", "tool_calls": functions}
    return tokenizer.apply_chat_template([message], tokenize=False).removesuffix("<end>")


def skip_without_python_calls():
    if not has_transformers(CALL_FORMS["LFM2"].oldest_transformers):
        pytest.skip("transformers is too old")


@pytest.mark.parametrize("family", FORMS)
def test_calls_are_read_back_as_the_template_wrote_them(family):
    if family == "lfm2":
        skip_without_python_calls()
    tokenizer = tokenizer_for(FORMS[family])
    calls = [
        ToolCall("repeat", {"text": "12", "times": 3, "where": [1, 2]}),
        ToolCall("repeat", {"text": '  if a < b:\n    f("é", {x: 1}, y=2)', "times": 1}),
        ToolCall("other", {}),
    ]
    parser = parser_for(tokenizer)
    assert parser.parse(written(tokenizer, *calls)) == calls
    assert parser.parse("It is f(x=1), or {2}.") == []


def test_a_malformed_call_is_answered_with_the_familys_own_form():
    tools = ToolUse({"repeat": repeat}, 5, parser=parser_for(tokenizer_for(FORMS["mistral"])))
    (message,) = tools.step("[TOOL_CALLS]repeat[ARGS]{oops").observation
    assert message["content"].startswith("Error: the call is malformed")
    assert "[TOOL_CALLS]tool_name[ARGS]" in message["content"]
    as_json = '{"name": "repeat", "arguments": {"text": "a", "times": 2, "where": []}}'
    assert tools.step(f"<tool_call>{as_json}</tool_call>").observation[0]["content"] == "aa"


def test_a_form_that_transformers_is_too_old_for_is_refused(monkeypatch):
    tokenizer = tokenizer_for("", ["<|tool_call_start|>"])
    monkeypatch.setattr("rlhf.utils.versions.transformers.__version__", "5.23.0")
    with pytest.raises(UserError, match=r"LFM2 needs transformers 5\.24 or newer, and 5\.23\.0"):
        parser_for(tokenizer)


def test_the_vocabulary_tells_the_form_if_the_template_shows_no_call():
    skip_without_python_calls()
    parser = parser_for(tokenizer_for("", ["<|tool_call_start|>"]))
    assert parser.parse("<|tool_call_start|>[f(a=1)]") == [ToolCall("f", {"a": 1})]


def test_a_tokenizers_own_response_template_reads_an_unlisted_form():
    tokenizer = tokenizer_for(UNKNOWN_FORM)
    field = {
        "open_pattern": r"RUN (?P<name>\w+) WITH",
        "close": ";",
        "content": "json",
        "repeats": True,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": {"tool_calls": field}}
    assert parser_for(tokenizer).parse('RUN f WITH {"a": 1};') == [ToolCall("f", {"a": 1})]


def test_a_form_that_cannot_be_read_is_refused_at_the_start(runs, tmp_path):
    options = options_for(tmp_path, tokenizer_for(UNKNOWN_FORM), [{"prompt": "6*7?"}])
    output = runs.refusal(*options, "env.tools=[builtin:calculator]")
    assert "RUN tool_name WITH" in output
    assert "data.system_prompt" in output


# Like gpt-oss's, it names a result after its call, and ends a call with a token that is no EOS.
CHANNEL_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'tool' %}"
    "[{{ loop.previtem.tool_calls[0].function.name }}]{{ m.content }}<|end|>"
    "{% else %}[{{ m.role }}]{% for call in m.tool_calls %}" + FORMS["gpt-oss"] + "{% else %}"
    "{{ m.content }}<end>{% endfor %}{% endif %}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt else '' }}"
)
CALL = '<|channel|>commentary to=functions.calculator<|message|>{"expression": "6*7"}'
XML_CALL = "<function=calculator><parameter=expression>6*7</parameter></function>"


@pytest.mark.parametrize(
    ("tokenizer", "first_turn", "observation"),
    [
        (
            byte_tokenizer(CHANNEL_TEMPLATE, ["<|channel|>", "<|message|>", "<|end|>", "<|call|>"]),
            f"<|channel|>analysis<|message|>{CALL}<|end|>{CALL}<|call|>",
            "[calculator]42<|end|>",
        ),
        (
            tokenizer_for(FORMS["qwen3.5"]),
            f"<think>{XML_CALL}</think><tool_call>{XML_CALL}</tool_call><end>",
            "[tool]42<end>",
        ),
    ],
    ids=["channels", "xml"],
)
def test_a_call_runs_and_one_in_a_thought_does_not(
    runs, tmp_path, monkeypatch, tokenizer, first_turn, observation
):
    script_policy(monkeypatch, tokenizer, first_turn, "42<end>")
    options = options_for(tmp_path, tokenizer, [{"prompt": "6*7?"}], max_position_embeddings=999)
    options += ["env.tools=[builtin:calculator]", "rollout.prompts=1", "rollout.max_new_tokens=250"]
    with runs.trainer(*options) as trainer:
        episode = trainer.source.collect(0).episodes[0]
    reply = tokenizer.decode(episode.tokens[episode.start :])
    assert reply == f"{first_turn}{observation}[assistant]42<end>"
    assert (episode.score.extras["tool_calls"], episode.score.extras["tool_errors"]) == (1, 0)
