"""Files as people save them give the clean file's rows, or a message with the line and cause."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from types import SimpleNamespace

import datasets
import pyarrow
import pytest

from rlhf.data import text_files
from rlhf.data.sets import EncodedSet
from rlhf.errors import UserError
from tests.data.reading import as_csv, load_source, read_pairs, read_values

ROWS = [
    ("Caf\u00e9; \u201c1, 2\u201d {x}?", "007"),
    ('Say "hi"\n\nthen go ', "1,000"),
    ("NA", "18"),
]
OBJECTS = [{"question": question, "answer": answer} for question, answer in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def delimited(delimiter=",", header=("question", "answer"), rows=ROWS):
    return as_csv([header, *rows], delimiter=delimiter)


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
    assert read_pairs(tmp_path / name, text.replace("\n", newline).encode(encoding)) == ROWS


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
    assert read_pairs(tmp_path / name, text) == ROWS


def test_cells_are_stripped_only_in_a_file_that_pads_its_header(tmp_path):
    assert read_pairs(tmp_path / "a.csv", 'question, answer\na , "1,000"\n') == [("a", "1,000")]
    assert read_pairs(tmp_path / "a.csv", "question,answer\na , b\n") == [("a ", " b")]


def test_parquet_saved_folders_and_splits_by_name(tmp_path):
    rows = datasets.Dataset.from_list(OBJECTS)
    (tmp_path / "repo/data").mkdir(parents=True)
    rows.select([0]).to_parquet(tmp_path / "repo/data/train_sft-00000-of-00002.parquet")
    rows.select([1, 2]).to_parquet(tmp_path / "repo/data/train_sft-00001-of-00002.parquet")
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows.select([0]), extra=rows).save_to_disk(tmp_path / "two")
    assert read_pairs(tmp_path / "repo", split="train_sft") == read_pairs(tmp_path / "one") == ROWS
    assert read_pairs(tmp_path / "two", split="extra") == ROWS
    with pytest.raises(UserError, match=r"no train split. It has: train_sft"):
        read_pairs(tmp_path / "repo")


def test_a_hub_id_is_loaded_with_its_configuration_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.utils.hub._failure", lambda *_: None)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *asked: {("a/b", "main"): {"hard": OBJECTS}}[asked]
    )
    assert read_pairs("a/b", subset="main", split="hard") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,1\nb,1,000\n", "line 3: the row has 3 cells"),
        ("a.csv", "question,answer,note\nGrams?,1,000,\nb,2,\n", "line 2: the row has 4 cells"),
        ("a.csv", "question,answer,note\na,1,x\nb,2,y\nTotal,3,\n", "line 4: .* totals"),
        ("a.csv", "question,answer\n\u00e9,1\n".encode() + b"\xe9,2\n", "line 3: .* data.encoding"),
        ("a.csv", 'question,answer\n"a\nb",1\nc\n', "line 4: the row has 1 cells"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "line 3: unexpected end"),
        ("a.csv", "question,answer\na,1\n\nb,\n", "line 4: there is nothing in the column answer"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "line 1: two columns"),
        ("a.csv", "q;a\na;1\n", "line 1: there is no column question.* one of: q, a"),
        ("a.csv", "Question\nquestion,level\na,1\n", "line 2: either this or line 1 is the header"),
        (
            "a.csv",
            ("question,answer\n" + "\u00e9,1\n" * 2000).encode() + b"\xe9,2\n",
            "line 2002: it holds bytes that are not utf-8.* data.encoding",
        ),
        ("a.jsonl", JSONL + '{"question": "a",}\n' + JSONL, "line 4: not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "a", "answer": NaN}', "line 4: there is nothing"),
        (
            "a.jsonl",
            JSONL + '{"question": "a", "answer": 1, "answer": 2}',
            "line 4: the key answer has two values",
        ),
        (
            "a.jsonl",
            JSONL + '{"question": "\\ud83d", "answer": 1}',
            "line 4: it holds .* half of a",
        ),
        ("a.jsonl", JSONL + '"text"', "line 4: each row must be a JSON object"),
        ("a.json", json.dumps(OBJECTS)[:-1], "line 1: the file ends before its array"),
        ("a.jsonl", '{"a":' * 100 + "1" + "}" * 100, "line 1: a row may be nested at most 64"),
        ("a.json", "[" * 10**6, "line 1: a row may be nested"),
    ],
    ids=range(19),
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}, {message}"):
        read_pairs(tmp_path / name, content)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.csv", "question,answer\n{},1\n"), ("a.jsonl", '\n{{"question": "{}", "answer": 1}}')],
)
def test_a_long_row_is_read_and_one_beyond_the_limit_is_refused(tmp_path, name, form):
    assert read_pairs(tmp_path / name, form.format("a" * 10**6)) == [("a" * 10**6, "1")]
    with pytest.raises(UserError, match="line 2: a row may hold at most"):
        read_pairs(tmp_path / name, form.format("a" * (text_files.MAX_ROW_CHARACTERS + 1)))


def test_a_row_with_more_column_names_than_the_header_stays_a_row(tmp_path):
    text = "question,answer,topic\na,1,x\ntext,input,prompt\nquestion,answer,text\nb,2,y\n"
    expected = [("a", "1"), ("text", "input"), ("question", "answer"), ("b", "2")]
    assert read_pairs(tmp_path / "a.csv", text) == expected


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello', "1"), ('He is 6 feet 2"', "2"), ("c", "3")],
        [("a", '"1'), ("b", '2"')],
        [('"Hello" she said', "1"), ('"never closed', "2")],
    ],
)
def test_a_stray_quote_in_a_tsv_file_is_text(tmp_path, caplog, rows):
    text = "question\tanswer\n" + "".join(f"{question}\t{answer}\n" for question, answer in rows)
    assert read_pairs(tmp_path / "a.tsv", text) == rows
    assert caplog.text.count("a.tsv, line 2: a quote does not enclose its cell") == 1


def test_a_quoted_tsv_cell_may_hold_indented_lines(tmp_path):
    rows = [("a", "def f():\n\treturn 1")]
    assert read_pairs(tmp_path / "a.tsv", delimited("\t", rows=rows)) == rows


def test_a_single_column_may_hold_any_delimiter(tmp_path):
    text = 'question\nWhat is 1,000 + 2?\nDear Ann,\na;b|c\td\n"x, ""y""\nz"\n'
    expected = ["What is 1,000 + 2?", "Dear Ann,", "a;b|c\td", 'x, "y"\nz']
    assert [row["question"] for row in read_values(tmp_path / "a.csv", text)] == expected


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "content"),
    [("train.jsonl", JSONL.encode()), ("train-01.tsv", delimited("\t").encode("utf-16"))],
    ids=["jsonl", "tsv"],
)
def test_compressed_files_are_read_alone_and_in_a_folder(tmp_path, name, content, suffix):
    path = tmp_path / f"{name}.{suffix}"
    compressed = COMPRESSORS[suffix](content)
    assert read_pairs(path, compressed) == ROWS
    assert read_pairs(tmp_path) == ROWS
    with pytest.raises(UserError, match=f"Cannot read data.path=.*{suffix}"):
        read_pairs(path, compressed[:-12])


def test_an_archive_beside_its_unpacked_file_adds_no_rows(tmp_path):
    (tmp_path / "train.jsonl").write_text(JSONL)
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    assert read_pairs(tmp_path) == ROWS


@pytest.mark.parametrize("plain_rows", [0, 500])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "jabłek"),
        ("cp1250", "Ile jabłek ma Paweł?"),
        ("cp1251", "пример"),
        ("cp1251", "Сколько будет два плюс два?"),
        ("cp1254", "Ayşe'nin kaç kalemi var? Beş"),
        ("gbk", "二加二等于几"),
        ("shift_jis", "にたすにはいくつ"),
        ("cp949", "이 더하기 이는 얼마입니까"),
        ("mac_roman", "Un café coûte 3 euros, déjà"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(tmp_path, encoding, text, plain_rows):
    rows = [("How many apples are left?", "3")] * plain_rows + [(text, "1")]
    with pytest.raises(UserError, match=r"[Ss]et data\.encoding"):
        read_pairs(tmp_path / "a.csv", delimited(rows=rows).encode(encoding))
    assert read_pairs(tmp_path / "a.csv", encoding=encoding) == rows


@pytest.mark.parametrize(
    "text",
    [
        "Janet\u2019s ducks lay 16 eggs",
        "It costs £5",
        "Wie viele Äpfel hat Jürgen?",
        "¿Cuántos años tiene José?",
        "Où est le café? 5 €",
        "blåbær på øya",
    ],
)
def test_windows_1252_needs_no_key(tmp_path, caplog, text):
    rows = [(text, "1")]
    assert read_pairs(tmp_path / "a.csv", delimited(rows=rows).encode("cp1252")) == rows
    assert not caplog.records


@pytest.mark.parametrize(
    "rows",
    [
        "a,essay,1\n" * 40,
        "a,text,0\nb,input,1\nc,text,2\n",
        "a,essay,0\nb,prompt,1\nc,essay,2\n",
        "\na,essay,0\n\ntext,input,1\n",
        '"Read the\ntext\nbelow",essay,0\nb,essay,1\n',
    ],
    ids=["plain", "input", "prompt", "double-spaced", "in-a-cell"],
)
@pytest.mark.parametrize("title", ["", "Sums\n"])
def test_a_missing_prompt_column_is_refused_with_the_headers_names(tmp_path, title, rows):
    message = f"line {1 + bool(title)}: there is no column prompt.* question, kind, answer\\.$"
    with pytest.raises(UserError, match=message):
        read_values(
            tmp_path / "a.csv", f"{title}question,kind,answer\n{rows}", prompt_column="prompt"
        )


@pytest.mark.parametrize("header", ["prompt,level", "instruction,output", "prompt"])
def test_a_title_may_stand_above_any_schemas_header(tmp_path, header):
    text = f"Sums\n\n{header}\n{header.replace('t', 'x')}\n"
    (row,) = read_values(tmp_path / "a.csv", text, prompt_column="prompt")
    assert list(row) == header.split(",")


def test_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.encoding=polish is not an encoding"):
        read_pairs(tmp_path / "a.csv", delimited(), encoding="polish")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-be"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    rows = [("plain", "1")] * 2000 + ROWS
    assert read_pairs(tmp_path / "a.csv", delimited(rows=rows).encode(encoding)) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "utf-16-le"])
def test_characters_of_several_bytes_may_lie_across_any_boundary(tmp_path, encoding):
    for shift in range(4):
        rows = [("a" * shift + "\U0001f600" * 3000, "1")]
        assert read_pairs(tmp_path / "a.csv", delimited(rows=rows).encode(encoding)) == rows


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.tsv", "a.json.gz"])
def test_memory_does_not_grow_with_the_rows(tmp_path, name):
    def peak_bytes(num_rows):
        rows = [(f"{number} " + "word " * 400, "1") for number in range(num_rows)]
        objects = [{"question": question, "answer": answer} for question, answer in rows]
        content = {
            "a.json": lambda: json.dumps(objects),
            "a.jsonl": lambda: "\n".join(map(json.dumps, objects)),
            "a.csv": lambda: delimited(rows=rows),
            "a.tsv": lambda: delimited("\t", rows=rows),
            "a.json.gz": lambda: gzip.compress(json.dumps(objects).encode()),
        }[name]()
        load_source(tmp_path / name, content)
        tracemalloc.start()
        source = load_source(tmp_path / name)
        prompts = EncodedSet([source], encode_whole_rows, "prompts", None, "")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert prompts[num_rows - 1].columns == objects[-1]
        return peak

    # The further 600 rows hold 1.2 MB of text.
    assert peak_bytes(1200) - peak_bytes(600) < 200_000


def encode_whole_rows(rows, data):
    return [SimpleNamespace(size=1, columns=row.values, identity=[[0]]) for row in rows]
