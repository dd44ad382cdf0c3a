"""Only what we wrote is replaced or deleted, and one module decides that."""

import os
import re
from pathlib import Path

import pytest

from rlhf.errors import RunError, UserError
from rlhf.utils import files
from tests.helpers.running import ROOT


def tree(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def theirs(tmp_path):
    """A folder with the user's `file`, `folder`, a `link` to that file and a `dangling` one."""
    (tmp_path / "folder").mkdir()
    for name in ("file", "folder/file", ".new.partial", ".new.previous"):
        (tmp_path / name).write_text("Mine")
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "dangling").symlink_to("unmounted")
    return tmp_path


@pytest.mark.parametrize("name", ["file", "folder", "link", "dangling", "file/below"])
def test_a_path_that_is_taken_is_refused_for_any_output(theirs, name):
    before = tree(theirs)
    with pytest.raises(UserError):
        files.write_output(theirs / name, "Ours", our_start="Ours")
    with pytest.raises(UserError), files.new_folder(theirs / name):
        pass
    assert tree(theirs) == before


def test_a_file_never_takes_the_place_of_a_folder(theirs):
    with pytest.raises(UserError, match="is a folder"):
        files.write_text(theirs / "folder", "Ours")
    assert tree(theirs / "folder") == {"file": "Mine"}


def test_names_like_our_scratch_names_are_left_alone(theirs):
    before = tree(theirs)
    with files.new_folder(theirs / "new") as folder:
        (folder / "file").write_text("Ours")
    files.recover(theirs)
    with pytest.raises(ValueError, match="no scratch name"):
        files.discard(theirs / ".new.partial")
    assert tree(theirs) == before | {"new/file": "Ours"}


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError), files.new_folder(Path(".")) as folder:
        (folder / "half").write_text(str(1 / 0))
    with files.new_folder(Path(".")) as folder:
        (folder / "file").write_text("Ours")
    assert sorted(os.listdir(".")) == ["file", "lost+found"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_appears_during_a_write_is_kept(tmp_path, exists):
    output = tmp_path / "output"
    if exists:
        output.mkdir()

    def write_while_the_user_does():
        with files.new_folder(output) as folder:
            (folder / "file").write_text("Ours")
            output.mkdir(exist_ok=True)
            (output / "file").write_text("Mine")

    with pytest.raises(UserError):
        write_while_the_user_does()
    assert tree(tmp_path) == {"output/file": "Mine"}


def republish(folder, text):
    files.partial_name(folder).mkdir()
    (files.partial_name(folder) / "weights").write_text(text)
    with files.writing(folder):
        files.publish(folder, ours=["weights"])


def test_the_users_files_outlast_the_replacing_and_the_removal_of_our_folder(theirs):
    folder = theirs / "folder"
    republish(folder, "old")
    republish(folder, "new")
    assert tree(folder) == {"file": "Mine", "weights": "new"}
    files.remove(folder, ["weights"])
    assert tree(folder) == {"file": "Mine"}


def test_a_folder_that_was_being_replaced_at_a_kill_comes_back(tmp_path, monkeypatch):
    republish(tmp_path / "step", "old")

    def fail(*_):
        raise OSError("The power is cut between the two renames.")

    monkeypatch.setattr(type(tmp_path), "replace", fail)
    with pytest.raises(RunError):
        republish(tmp_path / "step", "new")
    files.recover(tmp_path)

    assert tree(tmp_path) == {"step/weights": "old"}


def test_no_other_module_deletes_files():
    deleting = re.compile(r"\brmtree\(|\.unlink\(|\bos\.remove\(|\bshutil\.move\(")
    sources = (ROOT / "rlhf").rglob("*.py")
    found = [str(file.relative_to(ROOT)) for file in sources if deleting.search(file.read_text())]
    assert [name for name in found if "sandbox" not in name] == ["rlhf/utils/files.py"]
