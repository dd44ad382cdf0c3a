import pytest

from rlhf.utils import retries
from tests.helpers import tiny
from tests.helpers.reward_server import serving


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def labelled(tmp_path):
    rows = [row | {"Gold": tiny.WORDS[i % 3], "level": 3} for i, row in enumerate(tiny.toy_rows())]
    return [
        f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        "data.answer_column=gold",
        "eval.every=0",
    ]


@pytest.fixture
def function(tmp_path):
    """Save a reward's source, and return the override that names it."""

    def save(source, name="score"):
        (tmp_path / "mine.py").write_text(source)
        return f"reward.function={tmp_path}/mine.py:{name}"

    return save


@pytest.fixture
def server():
    with serving() as running:
        yield running
