"""Any table that Python's `csv` or `json` writes reads back equal, or is refused with its line."""

import csv
import json
import re

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from rlhf.errors import UserError
from tests.data.reading import as_csv, read_values

pytestmark = pytest.mark.slow

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

OTHER_COLUMNS = ["answer", "text", "input", "Level 2", "a,b", 'the "id"', "x;y", "\u00e9t\u00e9"]
TRICKY_TEXT = [*",;|\t\n\r\"' \\\0\x1b\x85\ufeff\u2028", "007", "1e3", "NA", "question", "text"]

texts = st.lists(st.sampled_from(TRICKY_TEXT) | st.text(max_size=4), max_size=5).map("".join)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
headers = st.lists(st.sampled_from(OTHER_COLUMNS), unique=True, max_size=3).flatmap(
    lambda others: st.permutations(["question", *others])
)
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
    }
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(texts, items, max_size=3),
    max_leaves=6,
)
json_rows = st.fixed_dictionaries({"question": texts}, optional={"answer": json_values})


@st.composite
def tables(draw):
    """Draw a header and rows. A blank row or a repeat of the header is no row."""
    header = draw(headers)
    row = st.lists(texts, min_size=len(header), max_size=len(header))
    rows = draw(st.lists(row, min_size=1, max_size=5))
    return header, [cells for cells in rows if "".join(cells).strip() and cells != header]


@seeded
@given(table=tables(), dialect=dialects, encoding=encodings)
def test_a_table_written_by_csv_reads_back(tmp_path, caplog, table, dialect, encoding):
    header, rows = table
    # Every kind of line break is read as \n. Python does not quote a \r unless it ends lines so.
    unified = [[re.sub("\r\n?", "\n", cell) for cell in cells] for cells in rows]
    written = rows if dialect["lineterminator"] == "\r\n" else unified
    path = tmp_path / ("a.tsv" if dialect["delimiter"] == "\t" else "a.csv")
    content = as_csv([header, *written], **dialect).encode(encoding)

    caplog.clear()
    try:
        values = read_values(path, content)
    except UserError as error:
        refusal = str(error)
        assert re.search(r"line \d+: either this or line 1 is the header", refusal)
        return
    # The same bytes can be one quoted row or several unquoted ones. The run then names the line.
    assume(not re.search(r"line \d+: a quote does not enclose", caplog.text))
    assert values == [dict(zip(header, cells, strict=True)) for cells in unified]


@seeded
@given(
    rows=st.lists(json_rows, min_size=1, max_size=5),
    layout=st.sampled_from(["lines", "array", "wrapped"]),
    indent=st.sampled_from([None, 2, "\t"]),
    ensure_ascii=st.booleans(),
    encoding=encodings,
    block=st.integers(1, 200),
)
def test_rows_written_by_json_read_back(
    tmp_path, monkeypatch, rows, layout, indent, ensure_ascii, encoding, block
):
    monkeypatch.setattr("rlhf.data.text_files._BLOCK_CHARACTERS", block)
    documents = {"lines": rows, "array": [rows], "wrapped": [{"version": 1, "data": rows}]}[layout]
    lines = [json.dumps(value, indent=indent, ensure_ascii=ensure_ascii) for value in documents]
    values = read_values(tmp_path / "a.json", "\n".join(lines).encode(encoding))
    assert json.dumps(values) == json.dumps(rows)  # as text, so that NaN equals NaN


@seeded
@given(rows=st.lists(json_rows, min_size=2, max_size=5), data=st.data())
def test_a_json_line_that_is_cut_short_is_refused_with_its_number(tmp_path, rows, data):
    lines = [json.dumps(row) for row in rows]
    index = data.draw(st.integers(0, len(lines) - 1))
    lines[index] = lines[index][: data.draw(st.integers(1, len(lines[index]) - 1))]
    with pytest.raises(UserError, match=f"a.jsonl, line {index + 1}: not valid JSON"):
        read_values(tmp_path / "a.jsonl", "\n".join(lines))
