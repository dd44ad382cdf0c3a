"""Write a data file, and read it as a run would."""

import csv
import io

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.schemas import Fields
from rlhf.data.splits import load_sources


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def load_source(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = DataConfig(path=str(path), **{"prompt_column": "question"} | options)
    (source,), _ = load_sources(data, needs_eval=False)
    return source


def read_values(path, content=None, **options):
    """Return the rows as the file has them."""
    return [row.values for row in load_source(path, content, **options).table]


def read_pairs(path, content=None, **options):
    """Return each row's prompt and answer."""
    source = load_source(path, content, answer_column="answer", **options)
    rows = [Fields(row, source.data) for row in source.table]
    return [(row.prompt(), row.columns()["answer"]) for row in rows]


def record_tokenized(monkeypatch):
    """Return a list that gets the length of every text that a tokenizer is given."""
    lengths = []
    call = PreTrainedTokenizerBase.__call__

    def recording(tokenizer, text, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", recording)
    return lengths
