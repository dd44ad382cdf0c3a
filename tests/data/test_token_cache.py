"""The cache of encoded rows saves the work, and never changes the result."""

import ast
import datetime
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest

from rlhf.config.schema import DataConfig
from rlhf.data import token_cache
from rlhf.data.examples import ExampleEncoder
from rlhf.data.prompts import encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.sets import EncodedSet
from rlhf.data.splits import load_sources
from rlhf.data.tables import Row
from rlhf.data.token_cache import TokenCache
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def path(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.written_rows(12))


def read(path, tokenizer=None, cached=True, pairs=False, max_tokens=None, images=False, **options):
    """Return all that a set gives, and how many rows were encoded for it."""
    tokenizer = tokenizer or tiny.make_tokenizer(chat=True)
    encode = partial(encode_prompts, tokenizer)
    if pairs:
        encode = ExampleEncoder(tokenizer, frozenset([tiny.EOS])).pairs
    encode = Mock(wraps=encode)
    cache = TokenCache(tokenizer, pairs, has_images=lambda: images) if cached else None
    sources, _ = load_sources(DataConfig(path=path, **options), needs_eval=False)
    rows = EncodedSet(sources, encode, "rows", max_tokens, "", cache=cache)
    items = [rows[index] for index in range(len(rows))]
    num_encoded = sum(len(call.args[0]) for call in encode.call_args_list)
    return (items, rows.fingerprint, rows.columns), num_encoded


@pytest.mark.parametrize("pairs", [False, True])
def test_rows_are_encoded_once_and_read_back_as_they_were(path, pairs):
    expected, _ = read(path, cached=False, pairs=pairs)
    assert read(path, pairs=pairs) == (expected, 12)
    assert read(path, pairs=pairs) == (expected, 0)


def test_of_ranks_that_start_together_one_encodes(path):
    tokenizers = [tiny.make_tokenizer(chat=True) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(partial(read, path), tokenizers))
    assert sorted(num_encoded for _, num_encoded in results) == [0, 0, 12]


def with_template(template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        {"tokenizer": tiny.make_tokenizer(tiny.WORDS[::-1], chat=True)},
        {"tokenizer": tiny.make_tokenizer(chat=True, eos="<unk>")},
        {"tokenizer": with_template(tiny.CHAT_TEMPLATE + " a")},
        {"chat_template_kwargs": {"think": True}},
        {"system_prompt": "j"},
        {"prompt_column": "chosen"},
        {"max_tokens": 12},
        {"pairs": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_whatever_decides_the_tokens_is_noticed(path, change):
    before, _ = read(path)
    after, _ = read(path, **change)
    assert after == read(path, cached=False, **change)[0]
    assert after != before


def test_an_edit_that_keeps_a_files_size_and_time_is_noticed(tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}])
    read(path)
    status = os.stat(path)
    tiny.write_rows(path, [{"prompt": "b"}])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(path)[0] == read(path, cached=False)[0]


def test_another_format_is_not_read(path, folder, monkeypatch):
    read(path)
    monkeypatch.setattr(token_cache, "FORMAT_VERSION", 2)
    assert read(path)[1] == 12
    assert sorted(file.name[:3] for file in folder.glob("*.tokens")) == ["v1-", "v2-"]


def test_warnings_are_repeated_from_the_cache(path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rlhf"), "propagate", True)
    read(path, max_tokens=12)
    caplog.clear()
    assert read(path, max_tokens=12)[1] == 0
    assert "Dropped 6 of 12 rows" in caplog.text


def test_columns_keep_types_that_json_lacks(tmp_path):
    row = {"prompt": "a", "day": datetime.date(2024, 2, 29), "blob": b"\xff"}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    read(str(tmp_path / "rows.parquet"))
    ((prompt,), *_), num_encoded = read(str(tmp_path / "rows.parquet"))
    assert (prompt.columns, num_encoded) == (row, 0)


@pytest.mark.parametrize("place", [0, 30, -30, -8, -1, "cut", "empty"])
def test_a_damaged_file_changes_nothing(path, folder, place):
    expected, _ = read(path)
    (file,) = folder.glob("*.tokens")
    content = bytearray(file.read_bytes())
    if isinstance(place, int):
        content[place] ^= 0xFF
    else:
        del content[len(content) // 2 if place == "cut" else 0 :]
    file.write_bytes(content)
    found, num_encoded = read(path)
    assert found == expected
    assert num_encoded > 0


def test_data_with_images_is_not_stored(path, folder):
    assert read(path, images=True)[0] == read(path, cached=False)[0]
    assert not list(folder.glob("*.tokens*"))


def test_a_folder_that_cannot_be_written_is_named_and_the_run_goes_on(runs, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert "Tokens cannot be cached in" in runs.train("run.steps=1").output


def test_files_that_were_not_used_for_a_month_are_deleted(path, folder):
    read(path)
    (old,) = folder.glob("*.tokens")
    (notes := folder / "notes.tokens").write_text("the user's")
    for file in (old, notes):
        os.utime(file, (0, 0))
    read(path, system_prompt="j")
    assert not old.exists()
    assert notes.exists()


def test_the_digest_covers_all_code_that_encoding_imports():
    root = Path(token_cache.__file__).parents[2]
    reached = set()
    waiting = {"rlhf.data.prompts", "rlhf.data.examples", "rlhf.data.audit", "rlhf.data.sets"}
    # These hold no logic of encoding, or give only rows and settings, whose values are digested.
    exempt = ("rlhf.errors", "rlhf.config.", "rlhf.envs.tasks.datasets")
    exempt += tuple(f"rlhf.utils.{name}" for name in ("files", "hub", "plugins", "seeding"))
    while waiting:
        file = root / (waiting.pop().replace(".", "/") + ".py")
        if not file.exists() or file in reached:
            continue
        reached.add(file)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rlhf"):
                names = [node.module, *(f"{node.module}.{item.name}" for item in node.names)]
                waiting.update(name for name in names if not name.startswith(exempt))
    assert root / "rlhf/utils/wire.py" in reached
    assert reached <= set(token_cache.code_files())


def test_a_file_of_format_1_still_reads():
    stored = token_cache.StoredRows(Path(__file__).with_name("format-1.tokens"))
    row = Fields(Row({"prompt": "a b"}, "row 1"), DataConfig())
    (expected,) = encode_prompts(tiny.make_tokenizer(chat=True), [row], DataConfig())
    assert stored.read(0, row) == expected
    assert stored.scan.columns == ["prompt"]


@pytest.mark.slow
def test_a_run_from_the_cache_is_the_run_that_filled_it(runs, folder):
    first = runs.train()
    assert len(list(folder.glob("*.tokens"))) == 2
    runs.train().assert_identical(first)
