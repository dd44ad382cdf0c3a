"""The schemas of other trainers, mixtures and evaluation sets."""

from collections import Counter

import datasets
import pytest

from rlhf.config.schema import DataConfig
from rlhf.data.examples import ExampleEncoder
from rlhf.data.prompts import encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.errors import UserError
from tests.helpers import tiny
from tests.helpers.byte_models import assistant, user

CHAT = tiny.make_tokenizer(chat=True)
PLAIN = tiny.make_tokenizer()
VERL = {
    "data_source": "sums",
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"index": 3},
}


def fields(row, **options):
    data = DataConfig(**options)
    return [Fields(Row(row, "row 1"), data)], data


def shown(episode):
    """Return the words, with those that are trained on in capitals."""
    words = CHAT.convert_ids_to_tokens(episode.tokens)
    return " ".join(
        word.upper() if trained else word
        for word, trained in zip(words, episode.actions, strict=True)
    )


def examples(kind, row, tokenizer=CHAT):
    return getattr(ExampleEncoder(tokenizer, frozenset([tiny.EOS])), kind)(*fields(row))[0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a b"},
        {"input": "a b", "label": "7"},
        {"prompt": [user("a b")]},
        {"prompt": [user([{"type": "text", "text": "a b"}])]},
        {"messages": [user("a b"), assistant("c")]},
        {"conversations": [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]},
        {"prompt": "a b", "completion": "c"},
        {"chosen": [user("a b"), assistant("c")], "rejected": [user("a b"), assistant("d")]},
        {"prompt": [user("a b")], **VERL},
    ],
)
def test_every_schema_gives_the_same_prompt(row):
    (prompt,) = encode_prompts(CHAT, *fields(row, system_prompt="e", template="{prompt} f"))
    assert CHAT.decode(prompt.tokens) == "<bos> <user> e <eos> <user> a b f <eos> <assistant>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "a", "input": "b"}, "one of: instruction, input"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "a role of: system"),
        ({"prompt": {"text": "a"}}, "must be text, or a list"),
    ],
)
def test_a_prompt_is_never_guessed(row, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        encode_prompts(CHAT, *fields(row))


def test_a_template_cannot_show_the_answer():
    with pytest.raises(UserError, match="would show the answer"):
        encode_prompts(
            PLAIN, *fields({"prompt": "a", "answer": "b"}, template="{prompt} \\boxed{Answer}")
        )


def test_a_rows_tools_reach_the_chat_template():
    tokenizer = tiny.make_tokenizer(chat=True)
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + tiny.CHAT_TEMPLATE
    )
    row = {"messages": [user("a"), assistant("b")], "tools": '[{"name": "j"}]'}
    assert tokenizer.decode(encode_prompts(tokenizer, *fields(row))[0].tokens).startswith("j <bos>")
    assert shown(examples("demonstrations", row, tokenizer).responses[0]).startswith("j <bos>")


def test_sft_teaches_an_eos_even_if_the_template_has_none():
    tokenizer = tiny.make_tokenizer(chat=True)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{{ eos_token }}", "j ")
    assert shown(
        examples("demonstrations", {"prompt": "a", "completion": "b"}, tokenizer).responses[0]
    ).endswith("> B J <EOS>")


def test_braces_in_the_text_stay_text():
    row = {"prompt": "{hint} {0} {", "Hint ": "{prompt}"}
    (prompt,) = encode_prompts(PLAIN, *fields(row, template="{hint}: {prompt} \\boxed{} {other}"))
    assert prompt.text == "{prompt}: {hint} {0} { \\boxed{} {other}"


@pytest.mark.parametrize(
    ("row", "tokenizer", "expected"),
    [
        ({"text": "a b"}, CHAT, "<bos> A B <EOS>"),
        ({"prompt": "a", "completion": " b c"}, PLAIN, "<bos> a B C <EOS>"),
        ({"prompt": "a", "completion": "a"}, CHAT, "<bos> <user> a <eos> <assistant> A <EOS>"),
        (
            {"messages": [user("a"), assistant("b"), user("b"), assistant("c d"), user("e")]},
            CHAT,
            "<bos> <user> a <eos> <assistant> B <EOS> <user> b <eos> <assistant> C D <EOS>",
        ),
        (
            {"prompt": [user("a"), assistant("b"), user("b")], "completion": [assistant("c")]},
            CHAT,
            "<bos> <user> a <eos> <assistant> b <eos> <user> b <eos> <assistant> C <EOS>",
        ),
    ],
)
def test_sft_trains_on_the_assistants_tokens_and_their_end_only(row, tokenizer, expected):
    assert shown(examples("demonstrations", row, tokenizer).responses[0]) == expected


@pytest.mark.parametrize("kind", ["pairs", "scored_pairs"])
def test_explicit_and_implicit_pairs_agree(kind):
    whole = {"chosen": [user("a b"), assistant("c")], "rejected": [user("a b"), assistant("d e")]}
    expected = examples(kind, {"prompt": "a b", "chosen": "c", "rejected": "d e"})
    assert expected == examples(kind, whole) == examples(kind, whole | {"prompt": "a b"})
    assert expected == examples(
        kind, {"prompt": [user("a b")], "chosen": [assistant("c")], "rejected": [assistant("d e")]}
    )
    assert expected == examples(kind, {"input": "a b", "chosen": "c", "rejected": "d e"})
    as_text = examples(kind, {"prompt": "a b", "chosen": " c", "rejected": " d e"}, PLAIN)
    assert as_text == examples(kind, {"chosen": "a b c", "rejected": "a b d e"}, PLAIN)


@pytest.mark.slow
def test_verls_parquet_and_function_work_under_a_recipe_made_for_other_columns(runs, tmp_path):
    model = tiny.save_model(tmp_path / "chat", tokenizer=CHAT)
    datasets.Dataset.from_list([{"prompt": [user("a b")], **VERL}]).to_parquet(
        tmp_path / "train.parquet"
    )
    (tmp_path / "reward.py").write_text("""
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return (data_source, ground_truth, extra_info["index"]) == ("sums", "7", 3)
""")
    columns = ["data.prompt_column=question", "data.answer_column=answer", "eval.every=0"]
    run = runs.train(
        f"model.name={model}",
        f"data.path={tmp_path}/train.parquet",
        f"reward.function={tmp_path}/reward.py",
        *columns,
    )
    assert run.column("reward/mean") == [1, 1]


@pytest.fixture
def mixture(tmp_path):
    big = tiny.write_rows(tmp_path / "big.jsonl", tiny.toy_rows())
    (tmp_path / "small.csv").write_text("question\nj a\nj b\nj c\n")
    small = [f"path={tmp_path}/small.csv", "prompt_column=question", "weight=3"]
    return [f"data.mixture.big={big}", *(f"data.mixture.small.{setting}" for setting in small)]


@pytest.mark.slow
def test_a_mixture_follows_its_weights_and_resumes(runs, mixture):
    options = [*mixture, "rollout.prompts=12", "eval.every=0"]
    runs.train(*options, "run.steps=1", name="run")
    run = runs.train(*options, name="run")
    run.assert_identical(runs.train(*options))
    met = Counter(sample["prompt"] for sample in run.samples)
    assert sorted(met.values()) == [1] * 6 + [6] * 3
    assert "not what the run began with" in runs.refusal(
        *options, "data.mixture.small.weight=1", "run.steps=3", name="run"
    )
    assert "Did you mean weight?" in runs.refusal(*options, "data.mixture.small.wieght=1")


@pytest.mark.slow
def test_rows_are_held_out_of_every_source_the_same_for_every_seed(runs, mixture):
    seeds = [
        runs.train(*mixture, "data.eval_path=null", "rollout.prompts=48", f"run.seed={seed}")
        for seed in (0, 1)
    ]
    held, again = ({s["prompt"] for s in run.samples if s["split"] == "eval"} for run in seeds)
    assert held == again
    assert sorted(prompt[0] for prompt in held) == ["b", "b", "j"]
    assert not held & {s["prompt"] for run in seeds for s in run.samples if s["split"] == "train"}
    assert set(seeds[0].column("eval/dropped")) == {0}


@pytest.mark.slow
def test_named_evaluation_sets_are_reported_apart(runs, tmp_path):
    seen = tiny.write_rows(tmp_path / "s.jsonl", tiny.toy_rows(32)[23:24] + tiny.toy_rows(32)[29:])
    fresh = tiny.write_rows(tmp_path / "f.jsonl", [{"q": "j"}])
    sets = [
        f"data.eval_sets.seen={seen}",
        f"data.eval_sets.new.path={fresh}",
        "data.eval_sets.new.prompt_column=q",
    ]
    run = runs.train(*sets)
    assert [run.metrics[0][f"eval/{name}prompts"] for name in ("", "seen/", "new/")] == [5, 3, 1]
    assert [run.metrics[0][f"eval/{name}dropped"] for name in ("", "seen/", "new/")] == [0, 1, 0]
    pooled = runs.train(*sets, "data.eval_path=null").metrics[0]
    assert pooled["eval/reward"] == pytest.approx(
        (3 * pooled["eval/seen/reward"] + pooled["eval/new/reward"]) / 4
    )
