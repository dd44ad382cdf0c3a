"""Files as people save them give the clean file's prompts, or a message with the file, line and cause."""

import csv
import io
import json
import tracemalloc

import datasets
import pytest

from rlhf.config.schema import DataConfig
from rlhf.data import text_formats
from rlhf.data.schemas import Fields
from rlhf.data.splits import load_sources
from rlhf.errors import UserError

ROWS = [
    ("Caf\u00e9; \u201c1, 2\u201d {x}?", "007"),
    ('Say "hi"\n\nthen go ', "1,000"),
    ("NA", "18"),
]
OBJECTS = [{"question": question, "answer": answer} for question, answer in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def delimited(delimiter=",", header=("question", "answer"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = DataConfig(path=str(path), prompt_column="question", answer_column="answer", **options)
    (source,), _ = load_sources(data, needs_eval=False)
    return [
        (fields.prompt(), fields.columns()["answer"])
        for fields in (Fields(row, data) for _, row in source.rows())
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", delimited()),
        ("a.jsonl", JSONL),
        ("a.json", json.dumps(OBJECTS, indent=2, ensure_ascii=False)),
    ],
    ids=["csv", "jsonl", "json"],
)
def test_encodings_and_line_breaks(tmp_path, name, text, encoding, newline):
    assert read(tmp_path / name, text.replace("\n", newline).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("semicolons.csv", delimited(";")),
        ("hint.csv", "sep=;\n" + delimited(";")),
        ("tabs.tsv", delimited("\t")),
        ("tabs.CSV", delimited("\t")),
        ("title.csv", "Sums, with one answer each\n,,\n\n" + delimited()),
        ("title-like-a-column.csv", "Question\n" + delimited()),
        ("blank.csv", delimited().replace("NA,", "\n,\n \nNA,") + ",\n\n"),
        ("names.csv", delimited(header=(" Question", "ANSWER"))),
        (
            "index.csv",
            delimited(header=("", "question", "answer", ""), rows=[(1, *row, "") for row in ROWS]),
        ),
        ("joined.csv", delimited(rows=ROWS[:1]) + delimited(rows=ROWS[1:])),
        ("blank.jsonl", "\n" + JSONL.replace("}\n", "}\n  \n").rstrip()),
        ("names.jsonl", JSONL.replace('"question"', '"Question "')),
        ("number.jsonl", JSONL.replace('"18"', "18")),
        ("float.jsonl", JSONL.replace('"18"', "18.0")),
        ("lines.json", JSONL),
        ("spaced.json", json.dumps(OBJECTS, separators=(" , ", ":"))),
        ("trailing.csv", delimited(header=("question", "answer "))),
        ("array.jsonl", json.dumps(OBJECTS)),
        ("indented.jsonl", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
        ("wrapped.json", json.dumps({"version": 1, "data": OBJECTS})),
    ],
    ids=lambda value: value[:24] if "\n" not in value else "",
)
def test_layouts(tmp_path, name, text):
    assert read(tmp_path / name, text) == ROWS


def test_cells_are_stripped_only_in_a_file_that_pads_its_header(tmp_path):
    assert read(tmp_path / "a.csv", 'question, answer\na , "1,000"\n') == [("a", "1,000")]
    assert read(tmp_path / "a.csv", "question,answer\na , b\n") == [("a ", " b")]


def test_parquet_saved_folders_and_splits_by_name(tmp_path):
    rows = datasets.Dataset.from_list(OBJECTS)
    (tmp_path / "repo/data").mkdir(parents=True)
    rows.select([0]).to_parquet(tmp_path / "repo/data/train_sft-00000-of-00002.parquet")
    rows.select([1, 2]).to_parquet(tmp_path / "repo/data/train_sft-00001-of-00002.parquet")
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows.select([0]), extra=rows).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "repo", split="train_sft") == read(tmp_path / "one") == ROWS
    assert read(tmp_path / "two", split="extra") == ROWS
    with pytest.raises(UserError, match=r"no train split. It has: train_sft"):
        read(tmp_path / "repo")


def test_a_hub_id_is_loaded_with_its_configuration_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.utils.hub._failure", lambda *_: None)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *asked: {("a/b", "main"): {"hard": OBJECTS}}[asked]
    )
    assert read("a/b", subset="main", split="hard") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,1\nb,1,000\n", "line 3: the row has 3 cells"),
        ("a.csv", 'question,answer\n"a\nb",1\nc\n', "line 4: the row has 1 cells"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "line 3: unexpected end"),
        ("a.csv", "question,answer\na,1\n\nb,\n", "line 4: there is nothing in the column answer"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "line 1: two columns"),
        ("a.csv", "q;a\na;1\n", "line 2: there is no column question.* one of: q, a"),
        (
            "a.csv",
            "question,answer\n\u043f\u0440\u0438\u043c\u0435\u0440,1\n".encode("cp1251"),
            "line 2: .* Save it as UTF-8",
        ),
        (
            "a.csv",
            "question,answer\n\u00e9,1\n".encode() + b"\xe9,2\n",
            "line 3: .* Save it as UTF-8",
        ),
        ("a.jsonl", JSONL + '{"question": "a",}\n' + JSONL, "line 4: not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "a", "answer": NaN}', "line 4: there is nothing"),
        (
            "a.jsonl",
            JSONL + '{"question": "a", "answer": 1, "answer": 2}',
            "line 4: the key answer has two values",
        ),
        ("a.jsonl", JSONL + '{"question": "\\ud83d", "answer": 1}', "line 4: it holds half"),
        ("a.jsonl", JSONL + '"text"', "line 4: each row must be a JSON object"),
        ("a.json", json.dumps(OBJECTS)[:-1], "line 1: the file ends before its array"),
        ("a.jsonl", '{"a":' * 100 + "1" + "}" * 100, "line 1: a row may be nested at most 64"),
        ("a.json", "[" * 10**6, "line 1: a row may be nested"),
    ],
    ids=range(16),
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}, {message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.csv", "question,answer\n{},1\n"), ("a.jsonl", '\n{{"question": "{}", "answer": 1}}')],
)
def test_a_long_row_is_read_and_one_beyond_the_limit_is_refused(tmp_path, name, form):
    assert read(tmp_path / name, form.format("a" * 10**6)) == [("a" * 10**6, "1")]
    with pytest.raises(UserError, match="line 2: a row may hold at most"):
        read(tmp_path / name, form.format("a" * (text_formats.MAX_ROW_CHARACTERS + 1)))


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_rows_are_not_held_in_memory(tmp_path, name):
    rows = [(f"{number} " + "word " * 400, "1") for number in range(5000)]
    text = (
        json.dumps([{"question": q, "answer": a} for q, a in rows])
        if name == "a.json"
        else delimited(rows=rows)
    )
    (tmp_path / name).write_text(text)
    tracemalloc.start()
    (source,), _ = load_sources(
        DataConfig(path=str(tmp_path / name), prompt_column="question"), needs_eval=False
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text) / 2
    assert [source.table[index].values["question"] for index in range(5000)] == [
        question for question, _ in rows
    ]
