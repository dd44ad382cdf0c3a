"""Every part of a chat row reaches the tokens, or the run says what is dropped and in which row."""

import json
from functools import partial

import datasets
import pytest

from rlhf.config.schema import DataConfig
from rlhf.data.audit import checked
from rlhf.data.examples import ExampleEncoder, mark_trained
from rlhf.data.prompts import encode_prompts
from rlhf.data.sets import EncodedSet
from rlhf.data.splits import Source
from rlhf.data.tables import Row
from rlhf.data.template import dropped_parts, set_chat_template, stop_ids
from rlhf.errors import UserError
from tests.data.reading import load_source, record_tokenized
from tests.helpers.byte_models import CHAT_TEMPLATE, END, assistant, byte_tokenizer, user

OPENING = "{{ '[assistant]' if add_generation_prompt else '' }}"
SHIP = {"name": "ship", "arguments": {"port": "Oslo"}}
SHIP_TEXT = json.dumps(SHIP)
TOOL_RESULT = {"role": "tool", "content": "ok"}


def template_of(message_body, opening=OPENING):
    return "{% for m in messages %}[{{ m.role }}]" + message_body + "{% endfor %}" + opening


def encode(encode_rows, rows, max_tokens=None, **options):
    source = rows
    if isinstance(rows, list):
        table = [Row(row, f"row {number}") for number, row in enumerate(rows, 1)]
        source = Source(table, DataConfig(**options))
    encoded = EncodedSet([source], checked(encode_rows, max_tokens), "rows", max_tokens, "")
    return [encoded[index] for index in range(len(encoded))]


def trained(rows, template=CHAT_TEMPLATE, special=(), eos=(END,), kind="demonstrations", **options):
    """Return the text of each episode, with its trained tokens between [[ and ]]."""
    tokenizer = byte_tokenizer(template, special)
    examples = encode(getattr(ExampleEncoder(tokenizer, frozenset(eos)), kind), rows, **options)
    return [mark_trained(tokenizer, episode) for item in examples for episode in item.responses]


def prompts(rows, template=CHAT_TEMPLATE, **options):
    tokenizer = byte_tokenizer(template)
    encoded = encode(partial(encode_prompts, tokenizer), rows, **options)
    return [tokenizer.decode(prompt.tokens) for prompt in encoded]


@pytest.fixture
def tokenized(monkeypatch):
    return record_tokenized(monkeypatch)


def say(speaker, value):
    return {"from": speaker, "value": value}


@pytest.mark.parametrize(
    ("kind", "key"), [("text", "text"), ("text", "value"), ("input_text", "text")]
)
def test_text_parts_give_their_words(kind, key):
    def parts(*words):
        return [{"type": kind, key: word} for word in words]

    row = {"messages": [user(parts("h", "i")), assistant(parts("hello"))]}
    assert trained([row]) == ["[user]hi<end>[assistant][[hello<end>]]"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "text", "words": "hi"}]), "has a text part with no words"),
        (user([{"type": "audio", "audio": "a.wav"}]), "has a part of type audio"),
        (say("function_call", "ship it"), "has a call that is not like"),
        (assistant("a", weight=1, loss=False), "has both weight and loss"),
        (assistant("a", value="b"), "has both content and value"),
        (assistant("a", weight="no"), "has a weight that is not a number"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_by_its_number(message, cause):
    with pytest.raises(UserError, match=f"row 1: message 2 of messages {cause}"):
        trained([{"messages": [user("a"), message]}])


@pytest.mark.parametrize(
    "call",
    [
        assistant(None, tool_calls=[{"type": "function", "function": SHIP}]),
        assistant("", tool_calls=[{"function": SHIP | {"arguments": '{"port":"Oslo"}'}}]),
        assistant("", tool_calls=json.dumps([SHIP])),
        assistant(None, function_call=SHIP),
        assistant([{"type": "tool_call", "value": SHIP_TEXT}]),
        say("function_call", SHIP_TEXT),
    ],
)
def test_every_spelling_of_a_call_gives_the_same_tokens(caplog, call):
    row = {
        "conversations": [say("human", "go"), call, say("observation", "ok"), say("gpt", "done")]
    }
    assert trained([row]) == [
        f"[user]go<end>[assistant][[{SHIP_TEXT}<end>]][tool]ok<end>[assistant][[done<end>]]"
    ]
    assert not caplog.records


@pytest.mark.parametrize("arguments", [SHIP["arguments"], '{"port": "Oslo"}'])
def test_a_template_that_joins_arguments_as_text_is_given_text(arguments):
    template = template_of(
        "{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}<end>"
    )
    call = assistant("", tool_calls=[SHIP | {"arguments": arguments}])
    (text,) = trained([{"messages": [user("go"), call]}], template)
    assert text.endswith('[[ship{"port": "Oslo"}<end>]]')


def test_a_template_that_reads_only_parts_is_given_parts():
    template = template_of("{% for part in m.content %}{{ part.text }}{% endfor %}<end>")
    assert prompts([{"prompt": "hi"}], template) == ["[user]hi<end>[assistant]"]


@pytest.mark.parametrize(
    "reply",
    [
        assistant("4", reasoning_content="add"),
        assistant("4", thinking="add"),
        assistant([{"type": "reasoning", "value": "add"}, {"type": "text", "value": "4"}]),
    ],
)
def test_every_spelling_of_a_thought_gives_the_same_tokens(caplog, reply):
    template = template_of("{{ m.reasoning_content }}|{{ m.content }}<end>")
    assert trained([{"messages": [user("2+2?"), reply]}], template)[0].endswith("[[add|4<end>]]")
    assert not caplog.records


@pytest.mark.parametrize("spell", [partial(say, "gpt"), str])
def test_a_sharegpt_pair_continues_its_conversation(spell):
    row = {"conversations": [say("human", "hi")], "chosen": spell("yes"), "rejected": spell("no")}
    assert trained([row], kind="pairs") == [
        "[user]hi<end>[assistant][[yes<end>]]",
        "[user]hi<end>[assistant][[no<end>]]",
    ]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": False}, {"step_loss_mask": 0}]
)
def test_a_reply_of_weight_zero_is_read_and_not_trained(mark):
    row = {"messages": [user("a"), assistant("wrong", **mark), user("no"), assistant("right")]}
    assert trained([row]) == [
        "[user]a<end>[assistant]wrong<end>[user]no<end>[assistant][[right<end>]]"
    ]


def test_a_system_column_comes_before_the_configs_system_prompt():
    rows = [{"prompt": "a", "system": "Be brief."}, {"prompt": "a", "system": ""}]
    assert prompts(rows, system_prompt="Be kind.") == [
        "[system]Be brief.<end>[user]a<end>[assistant]",
        "[system]Be kind.<end>[user]a<end>[assistant]",
    ]


@pytest.mark.parametrize(
    "options", [{}, {"prompt_column": "instruction", "completion_column": "output"}]
)
def test_alpacas_input_and_history_are_part_of_the_prompt(options):
    rows = [
        {"instruction": "Translate.", "input": "cat", "output": "x", "history": [["a", "b"]]},
        {"instruction": "Greet.", "input": "", "output": "y"},
    ]
    assert trained(rows, **options) == [
        "[user]a<end>[assistant]b<end>[user]Translate.\n\ncat<end>[assistant][[x<end>]]",
        "[user]Greet.<end>[assistant][[y<end>]]",
    ]


def test_a_column_that_the_config_places_itself_is_not_added_again():
    tokenizer = byte_tokenizer()
    row = {"instruction": "a", "input": "b", "system": "c"}
    options = {"prompt_column": "instruction", "template": "{system} {prompt} {input}"}
    (prompt,) = encode(partial(encode_prompts, tokenizer), [row], **options)
    assert prompt.messages == [user("c a b")]


def test_a_rows_template_options_override_the_configs():
    rows = [
        {"prompt": "a"},
        {"prompt": "a", "chat_template_kwargs": {"effort": "high"}},
        {"prompt": "a", "chat_template_kwargs": '{"effort": "none"}'},
    ]
    texts = prompts(rows, "{{ effort }}" + CHAT_TEMPLATE, chat_template_kwargs={"effort": "low"})
    assert [text.partition("[")[0] for text in texts] == ["low", "high", "none"]
    with pytest.raises(UserError, match="row 1: chat_template_kwargs must be"):
        prompts([{"prompt": "a", "chat_template_kwargs": {"chat_template": "b"}}])


def test_arrow_adds_no_nulls_to_tools_and_calls(tmp_path):
    def row(name, key):
        function = {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}
        call = {"function": {"name": name, "arguments": {key: "x"}}}
        return {
            "tools": [{"type": "function", "function": function}],
            "messages": [user("go"), assistant("", tool_calls=[call])],
        }

    rows = [row("ship", "port"), row("bake", "flour")]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path)
    source = load_source(tmp_path, prompt_column="prompt")
    assert "null" in json.dumps(source.table[0].values["tools"])
    assert trained(source) == trained(rows)


def test_a_null_argument_that_the_file_itself_holds_is_kept():
    call = assistant("", tool_calls=[{"name": "ship", "arguments": {"port": None}}])
    assert '{"port": null}' in trained([{"messages": [user("go"), call]}])[0]


def test_a_prefill_is_continued_and_not_trained():
    row = {"prompt": [user("2+2?"), assistant("Step 1:")], "completion": " add"}
    assert prompts([row]) == ["[user]2+2?<end>[assistant]Step 1:"]
    assert trained([row]) == ["[user]2+2?<end>[assistant]Step 1:[[ add<end>]]"]
    (prompt,) = encode(partial(encode_prompts, byte_tokenizer()), [row])
    assert prompt.with_reply([assistant(" add")]) == [user("2+2?"), assistant("Step 1: add")]


def test_a_stop_token_that_opens_the_next_turn_is_trained(caplog):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt else '' }}"
    )
    talk = [user("a"), assistant("CALL"), TOOL_RESULT, assistant("1"), user("c"), assistant("2")]
    special = ["<user>", "<tool>", "<assistant>"]
    assert trained([{"messages": talk}], template, special, eos=(END, END + 1, END + 2)) == [
        "<user>a<assistant>[[CALL<tool>]]ok<assistant>[[1<user>]]c<assistant>[[2<end>]]"
    ]
    assert not caplog.records


def test_a_tool_result_is_not_trained_when_later_turns_make_the_template_drop_thoughts():
    template = (
        "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set last.user = loop.index %}{% endif %}{% endfor %}"
    ) + template_of("{{ m.reasoning_content if loop.index > last.user }}{{ m.content }}<end>")
    thinking = assistant("call", reasoning_content="a long thought ")
    talk = [user("a"), thinking, TOOL_RESULT, assistant("b"), user("c"), assistant("d")]
    assert trained([{"messages": talk}], template, strict=False) == [
        "[user]a<end>[assistant][[call<end>]][tool]ok<end>[assistant][[b<end>]]"
        "[user]c<end>[assistant][[d<end>]]"
    ]


def test_the_next_turns_opening_is_not_trained_when_only_the_last_reply_ends_in_the_eos():
    template = template_of(
        "{{ m.content }}{{ '<end>' if loop.last and m.role != 'user' else '<turn>' }}"
    )
    talk = [user("a"), assistant("b"), user("c"), assistant("d")]
    assert trained([{"messages": talk}], template, ["<turn>"]) == [
        "[user]a<turn>[assistant][[b<turn>]][user]c<turn>[assistant][[d<end>]]"
    ]


TEXT_ONLY = template_of("{{ m.content }}<end>")
NO_THOUGHTS = template_of("{{ m.content.split('</think>') | last }}<end>", OPENING + "<think>")
NO_SYSTEM = template_of("{{ m.content if m.role != 'system' }}<end>")
NO_ARGUMENTS = template_of(
    "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}<end>"
)
THOUGHT = assistant("<think>add them</think>4")
CALL = assistant("", tool_calls=[SHIP])


@pytest.mark.parametrize(
    ("template", "messages", "columns", "notice"),
    [
        (NO_THOUGHTS, [THOUGHT], {}, "drops the reply's thought"),
        (NO_THOUGHTS, [THOUGHT, user("b"), assistant("c")], {}, "thought of an earlier reply"),
        (TEXT_ONLY, [assistant("4", reasoning="add them")], {}, "drops the reply's thought"),
        (TEXT_ONLY, [CALL], {}, "drops a tool call"),
        (NO_ARGUMENTS, [CALL], {}, "drops an argument of a tool call"),
        (TEXT_ONLY, [assistant("b")], {"tools": [{"name": "ship"}]}, "description of a tool"),
        (NO_SYSTEM, [assistant("b")], {"system": "Be brief."}, "a message of the role system"),
        (TEXT_ONLY, [assistant("b", weight=0.5)], {}, "neither 0 nor 1"),
        (TEXT_ONLY, [assistant("b", masked=True)], {}, "has the flag 'masked'"),
        (TEXT_ONLY, [user("b", train=True), assistant("b")], {}, "only replies are trained"),
        (TEXT_ONLY, [assistant("b")], {"system": [{"text": "a"}]}, "system is not used"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_a_loss_stops_at_its_row_or_is_reported_once_if_the_user_allows_it(
    caplog, template, messages, columns, notice
):
    plain = {"messages": [user("a"), assistant("b")]}
    lossy = {"messages": [user("a"), *messages], **columns}
    with pytest.raises(UserError, match=f"row 2: .*{notice}.* data.strict=false"):
        trained([plain, lossy, lossy], template)

    assert len(trained([plain, lossy, lossy], template, strict=False)) == 3
    (warning,) = caplog.messages
    assert warning.startswith("row 2 and 1 more: ")
    assert notice in warning


@pytest.mark.parametrize(
    ("template", "messages", "columns", "notice"),
    [
        (TEXT_ONLY, [assistant("b")], {"chat_template_kwargs": {"efort": 1}}, "no option efort"),
        (template_of("{{ m.content }}"), [assistant("b")] * 2, {}, "no stop token"),
        (TEXT_ONLY, [assistant("b", language="en")], {}, "the key 'language', which is not read"),
        (TEXT_ONLY, [assistant("b")], {"tools": "ship"}, "no tool is shown"),
    ],
    ids=range(4),
)
def test_what_changes_no_trained_token_is_reported_once_with_its_first_row(
    caplog, template, messages, columns, notice
):
    plain = {"messages": [user("a"), assistant("b")]}
    odd = {"messages": [user("a"), *messages], **columns}
    trained([plain, odd, odd], template)
    (warning,) = caplog.messages
    assert warning.startswith("row 2 and 1 more: ")
    assert notice in warning


def test_a_key_that_is_empty_or_that_the_template_reads_is_not_reported(caplog):
    row = {"messages": [user("a"), assistant("b", final=True, annotations=[], refusal=None)]}
    (text,) = trained([row], template_of("{{ m.content }}{{ '!' if m.final }}<end>"))
    assert text.endswith("[[b!<end>]]")
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        (
            {"template": NO_SYSTEM},
            "the chat template drops or rewrites a message of the role system",
        ),
        ({"chat": False}, "the column system is not used"),
    ],
)
def test_what_a_prompt_loses_stops_the_run_too(caplog, options, notice):
    rows = [{"prompt": "a", "system": "Be brief."}]
    with pytest.raises(UserError, match=f"row 1: {notice}"):
        prompts(rows, **options)
    prompts(rows, strict=False, **options)
    assert f"row 1: {notice}" in caplog.text


def test_a_conversation_named_as_the_prompt_does_not_give_its_reply_away():
    with pytest.raises(UserError, match=r"row 1: the prompt ends in an assistant's message"):
        prompts([{"messages": [user("2+2?"), assistant("4")]}], prompt_column="messages")


def test_a_loss_in_a_row_that_is_dropped_anyway_stops_nothing():
    rows = [{"prompt": "a"}, {"prompt": "a" * 99, "system": "Be brief."}]
    assert prompts(rows, NO_SYSTEM, max_tokens=50) == ["[user]a<end>[assistant]"]


def encoder_of(kind, tokenizer):
    if kind == "prompts":
        return partial(encode_prompts, tokenizer)
    return getattr(ExampleEncoder(tokenizer, frozenset([END])), kind)


def rows_with(*texts):
    return [{"prompt": text, "completion": "b", "chosen": "b", "rejected": "c"} for text in texts]


KINDS = ["prompts", "demonstrations", "pairs", "scored_pairs"]


@pytest.mark.parametrize("chat", [None, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_row_is_refused_or_dropped_before_it_is_tokenized(tokenized, kind, chat):
    encode_rows = encoder_of(kind, byte_tokenizer())
    rows = rows_with("a", "a " * 10**6, "c")
    with pytest.raises(UserError, match=r"row 2: it has 2,000,0\d\d characters.*data.strict"):
        encode(encode_rows, rows, 500, chat=chat)
    assert len(encode(encode_rows, rows, 500, chat=chat, strict=False)) == 2
    assert len(encode(encode_rows, rows_with("a", "a " * 10**5), 500, chat=chat)) == 1
    assert max(tokenized) < 20_000


def test_a_long_row_that_just_fits_is_kept():
    tokenizer = byte_tokenizer()
    rows = rows_with("<end>" * 8000, "<end>" * 8001)
    (prompt,) = encode(encoder_of("prompts", tokenizer), rows, 8000, chat=False)
    assert prompt.tokens == [END] * 8000


@pytest.mark.parametrize("chat", [None, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_token_without_an_embedding_is_refused_with_its_row(kind, chat):
    tokenizer = byte_tokenizer()
    tokenizer.num_embeddings = len(tokenizer)
    tokenizer.add_tokens(["<plan>"])
    with pytest.raises(UserError, match=r"row 2: it holds the token <plan> \(id 257\)"):
        encode(encoder_of(kind, tokenizer), rows_with("a", "hi <plan>"), chat=chat)


@pytest.mark.parametrize("encode_rows", [prompts, trained, partial(trained, kind="scored_pairs")])
def test_a_row_that_the_template_refuses_is_named(encode_rows):
    refusal = "{{ raise_exception('no system here') if messages[0].role == 'system' }}"
    row = {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}
    with pytest.raises(UserError, match=r"row 2: .*no system here.*data\.chat_template"):
        encode_rows([row, row | {"system": "s"}], refusal + CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("closing", "chat", "expected"),
    [
        ("<turn>\n", None, {END, END + 1}),
        ("<turn>\n", False, {END}),
        ("<turn><end>", None, {END}),
        ("\n", None, {END}),
    ],
)
def test_the_templates_end_of_turn_stops_a_response_if_no_eos_does(closing, chat, expected):
    tokenizer = byte_tokenizer(template_of("{{ m.content }}" + closing), ["<turn>"])
    assert stop_ids(tokenizer, DataConfig(chat=chat), frozenset([END])) == expected


def test_probes_tell_what_a_template_leaves_out():
    whole = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    assert dropped_parts(byte_tokenizer(whole), {}) == []
    assert dropped_parts(byte_tokenizer(NO_SYSTEM), {}) == [
        "system messages",
        "the last reply's reasoning_content",
        "earlier replies' reasoning_content",
        "tool calls",
    ]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("missing.jinja", "neither Jinja text nor a UTF-8 file"),
        ("{% for m in messages %}", "cannot be applied"),
        ("{{ eos_token }}", "does not show the user's message"),
    ],
)
def test_a_bad_chat_template_is_refused(template, cause):
    with pytest.raises(UserError, match=f"data.chat_template .*{cause}"):
        set_chat_template(byte_tokenizer(), DataConfig(chat_template=template))
