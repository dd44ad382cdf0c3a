"""No evaluated prompt is trained on, and training leaves the test split alone."""

import random
from dataclasses import replace

import pytest
from PIL import Image

from rlhf.config.schema import Config, DataConfig, EnvConfig
from rlhf.config.secrets import stored_form
from rlhf.data.splits import load_sources
from rlhf.errors import UserError
from rlhf.run.task import read_sources
from tests.helpers import tiny


def read(dataset, for_training=True, config=None, path="python:dataset", **options):
    """Return the rows that are trained on, and those that are evaluated."""
    data = DataConfig(path=path, **options)
    config = replace(config or Config(), data=data)
    training, evaluation = read_sources(config, data, {path: dataset}, for_training)
    return [
        [row.values for source in sources for _, row in source.rows()]
        for sources in (training, evaluation[""])
    ]


def numbered(name, count):
    return [{"prompt": f"{name} {number}"} for number in range(count)]


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]


FORMS = {
    "pairs": lambda p, k: {"prompt": f"{p}?", "chosen": f"good {k}", "rejected": f"bad {k}"},
    "messages": lambda p, k: {"messages": chat(f"{p}?", f"reply {k}")},
    "exchanges": lambda p, k: {"chosen": chat(f"{p}?", f"a{k}"), "rejected": chat(f"{p}?", "b")},
    "transcripts": lambda p, k: {
        "chosen": f"\n\nHuman: {p}?\n\nAssistant: {'Well, ' * k}yes",
        "rejected": f"\n\nHuman: {p}?\n\nAssistant: {'Well, ' * k}no",
    },
    "labels": lambda p, k: {"state": f"{p}?", "choices": list("abcd"), "label": k},
    "images": lambda p, k: {"prompt": "?", "image": Image.new("L", (1, 1), p), "answer": k},
    "systems": lambda p, k: {"prompt": "?", "system": f"Be {p}.", "answer": k},
}


@pytest.mark.parametrize("form", FORMS)
def test_all_the_rows_of_a_prompt_are_held_out_together(form):
    places = [(prompt, copy) for prompt in range(50) for copy in range(4)]
    random.Random(1).shuffle(places)
    rows = [FORMS[form](*place) for place in places]
    prompt_of = {id(row): prompt for row, (prompt, _) in zip(rows, places, strict=True)}
    trained, held = read(rows)
    assert (len(trained), len(held)) == (180, 20)
    assert not {prompt_of[id(row)] for row in trained} & {prompt_of[id(row)] for row in held}


def test_distinct_prompts_are_held_out_alike_by_either_rule():
    rows = numbered("q", 95)
    expected = [rows[index] for index in sorted(random.Random(0).sample(range(95), 9))]
    assert read(rows)[1] == read(rows, hold_out="rows")[1] == expected


def test_a_column_that_the_template_shows_is_part_of_the_prompt():
    rows = [{"prompt": "Sum it up.", "post": str(number)} for number in range(20)]
    assert len(read(rows, template="{post} {prompt}")[1]) == 2
    with pytest.raises(UserError, match="fewer than two prompts"):
        read(rows)


def test_an_environment_may_hide_every_task_behind_one_prompt():
    config = Config(env=EnvConfig(name="builtin:guess_number"))
    assert len(read([{"prompt": "Play."}] * 20, config=config)[1]) == 2


def test_a_held_out_prompt_is_taken_from_every_source_of_a_mixture(tmp_path):
    paths = {n: tiny.write_rows(tmp_path / f"{n}.jsonl", numbered("q", 30 + n)) for n in (0, 20)}
    trained, held = read(None, path="", mixture={f"s{n}": path for n, path in paths.items()})
    assert len(held) >= 8
    assert not any(row in trained for row in held)


def test_training_holds_prompts_out_rather_than_choose_on_the_test_split():
    splits = {"train": numbered("train", 40), "test": numbered("test", 7)}
    trained, held = read(splits)
    assert sorted(trained + held, key=str) == sorted(splits["train"], key=str)
    whole = [splits["train"], splits["test"]]
    assert read(splits, eval_split="test") == read(splits, hold_out="rows") == whole
    assert read(splits, for_training=False) == whole
    with pytest.raises(UserError, match=r"data\.eval_split=test"):
        read(splits, eval_path="python:dataset")


def test_nor_does_the_test_split_of_a_named_set_choose(tmp_path):
    for split in ("train", "test"):
        tiny.write_rows(tmp_path / f"{split}.jsonl", numbered(split, 5))
    trained, held = read(numbered("q", 40), eval_sets={"bench": str(tmp_path)})
    assert (len(trained), len(held)) == (36, 4)


def test_a_longer_read_of_a_stream_holds_out_the_same_prompts():
    short, long = (read(numbered("q", count), path="python:stream") for count in (1000, 1500))
    assert short[1] == long[1]


def test_trained_prompts_are_left_out_of_an_evaluation_in_whatever_form():
    validation = [{"prompt": chat("q 3")}, {"prompt": "q 4 "}, {"prompt": "new"}]
    splits = {"train": numbered("q", 5), "validation": validation}
    assert read(splits) == [splits["train"], validation[2:]]
    assert read(splits, hold_out="rows") == [splits["train"], validation]
    with pytest.raises(UserError, match="none is held out"):
        read(splits | {"validation": validation[:2]})


def test_a_generated_task_trains_on_all_of_its_training_rows():
    data = DataConfig(path="builtin:review_openings")
    (training,), evaluation = load_sources(data, needs_eval=True)
    assert not training.excluded
    assert [len(source.table) for source in evaluation[""]] == [96]


@pytest.mark.slow
def test_a_run_that_predates_the_rule_resumes_with_the_rows_that_it_began_with(runs, monkeypatch):
    (folder := runs.folder / "splits").mkdir()
    tiny.write_rows(folder / "train.jsonl", tiny.toy_rows())
    tiny.write_rows(folder / "test.jsonl", tiny.toy_rows(29)[24:])
    options = [f"data.path={folder}", "data.eval_path=null"]

    def without_the_rules(config):
        stored = stored_form(config)
        del stored["data"]["hold_out"], stored["data"]["strict"]
        return stored

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rlhf.checkpoint.manager.stored_form", without_the_rules)
        runs.train(*options, "data.hold_out=rows", "run.steps=1", name="run")
    runs.train(*options, name="run")
    assert set(runs.train(*options, "run.steps=3", name="run").column("eval/prompts")) == {5}
    assert set(runs.train(*options, "run.steps=1").column("eval/prompts")) == {2}
