"""Telling a hub id from a path."""

import pytest

from rlhf.errors import UserError
from rlhf.utils import hub


@pytest.fixture(autouse=True)
def beside_a_folder_called_qwen(tmp_path, monkeypatch):
    (tmp_path / "Qwen/local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_is_cached", lambda name, kind: False)
    monkeypatch.setattr(hub, "_failure", lambda name, kind: None if name == "Qwen/real" else "404")


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_a_folder_with_the_publishers_name_does_not_hide_the_hub(kind):
    assert not hub.is_local("Qwen/real", "model.name", kind)
    assert hub.is_local("Qwen/local", "model.name", kind)


def test_a_name_that_is_in_neither_place_is_refused_with_both():
    with pytest.raises(UserError, match=r"no such file or folder .* the hub .*: 404"):
        hub.is_local("Qwen/locl", "model.name")
