"""`--push`, against a stand-in for the hub's client that keeps a repository in a folder."""

import json
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import filter_repo_objects

from rlhf.errors import UserError
from rlhf.results import hub


def write_files(folder, names, text="theirs"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


class FakeHub:
    def __init__(self, folder):
        self.folder = folder
        self.failing = None

    def create_repo(self, repo, private, exist_ok):
        assert private
        self._answer("create_repo")
        self.folder.mkdir(exist_ok=exist_ok)

    def list_repo_files(self, repo):
        return list(files_in(self.folder))

    def hf_hub_download(self, repo, file):
        return self.folder / file

    def upload_folder(self, repo_id, folder_path, commit_message, allow_patterns, delete_patterns):
        self._answer("upload_folder")
        if delete_patterns:
            for name in filter_repo_objects(files_in(self.folder), allow_patterns=delete_patterns):
                (self.folder / name).unlink()
        for name in filter_repo_objects(files_in(folder_path), allow_patterns=allow_patterns):
            (self.folder / name).write_bytes((folder_path / name).read_bytes())
        return SimpleNamespace(commit_url="the-commit")

    def _answer(self, name):
        if name == self.failing:
            raise OSError("401 Unauthorized")


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "repository")
    monkeypatch.setattr(hub, "HfApi", lambda: fake)
    return fake


def push(folder, names):
    write_files(folder, names, "ours")
    write_files(folder, ["rlhf.json"], "{}")
    hub.check_can_push("me/it")
    hub.push_folder(folder, [*names, "rlhf.json"], "me/it", step=1)


def test_a_push_deletes_only_what_an_earlier_push_wrote(fake, tmp_path):
    theirs = ["README.md", "models/v1/model.safetensors", "adapter_notes.txt", "v0/config.json"]
    write_files(fake.folder, theirs)
    push(tmp_path / "whole", ["README.md", "config.json", "model.safetensors"])
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    push(tmp_path / "adapter", ["README.md", *adapter])
    assert files_in(fake.folder) == {*theirs, *adapter, "rlhf.json"}
    assert {(fake.folder / name).read_text() for name in theirs} == {"theirs"}


@pytest.mark.parametrize("theirs", ["model-00001-of-00002.safetensors", "tokenizer.json"])
def test_a_push_never_replaces_or_shadows_a_model_that_it_did_not_write(fake, tmp_path, theirs):
    write_files(fake.folder, [theirs])
    with pytest.raises(UserError, match=f"holds {theirs}, which rlhf did not push"):
        push(tmp_path / "adapter", ["adapter_model.safetensors", "tokenizer.json"])
    assert files_in(fake.folder) == {theirs}
    assert (fake.folder / theirs).read_text() == "theirs"


def test_a_push_follows_one_whose_record_lists_no_files(fake, tmp_path):
    write_files(fake.folder, ["config.json", "model.safetensors", "models/model.safetensors"])
    write_files(fake.folder, ["rlhf.json"], json.dumps({"format": 1}))
    push(tmp_path / "adapter", ["adapter_model.safetensors"])
    left = {"adapter_model.safetensors", "models/model.safetensors", "rlhf.json"}
    assert files_in(fake.folder) == left


@pytest.mark.slow
def test_a_push_is_tried_before_the_export_and_sends_it_whole(runs, command, fake):
    run = runs.train()

    def export(name, status=0):
        return command("export", run.path, runs.folder / name, "--push", "me/it", status=status)

    fake.failing = "create_repo"
    assert "hf auth login" in export("refused", status=2)
    assert not (runs.folder / "refused").exists()
    fake.failing = "upload_folder"
    assert "The export is whole" in export("kept", status=1)
    assert (runs.folder / "kept/model.safetensors").exists()
    fake.failing = None
    assert "Pushed it to the-commit" in export("sent")
    assert files_in(fake.folder) == files_in(runs.folder / "sent") >= {"README.md", "config.json"}
