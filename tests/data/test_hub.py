"""Telling a hub id from a path."""

from functools import partial

import pytest
from huggingface_hub import constants

from rlhf.errors import UserError
from rlhf.utils import hub
from tests.helpers.reward_server import serving


@pytest.fixture
def beside_a_folder_called_qwen(tmp_path, monkeypatch):
    (tmp_path / "Qwen/local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_is_cached", lambda name, kind: False)
    monkeypatch.setattr(hub, "_failure", lambda name, kind: None if name == "Qwen/real" else "404")


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_a_folder_with_the_publishers_name_does_not_hide_the_hub(beside_a_folder_called_qwen, kind):
    assert not hub.is_local("Qwen/real", "model.name", kind)
    assert hub.is_local("Qwen/local", "model.name", kind)


def test_a_name_that_is_in_neither_place_is_refused_with_both(beside_a_folder_called_qwen):
    with pytest.raises(UserError, match=r"no such file or folder .* the hub .*: 404"):
        hub.is_local("Qwen/locl", "model.name")


def test_a_gated_model_is_refused_in_the_hubs_words_though_its_card_is_cached(
    tmp_path, monkeypatch
):
    snapshot = tmp_path / "models--big--gated/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "README.md").write_text("A card.")
    words = "Access to model big/gated is restricted. Please log in."
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hub, "scan_cache_dir", partial(hub.scan_cache_dir, tmp_path))
    with serving() as server:
        server.answer = lambda _: (
            401,
            "",
            ("X-Error-Code", "GatedRepo"),
            ("X-Error-Message", words),
        )
        monkeypatch.setattr(hub, "hf_hub_url", lambda *_, **__: server.url)
        with pytest.raises(UserError, match=f"Cannot access gated repo .* {words}"):
            hub.is_local("big/gated", "model.name")
        (snapshot / "config.json").write_text("{}")
        assert hub.is_local("big/gated", "model.name")
