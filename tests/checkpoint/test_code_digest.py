"""A reward is told from another by its source, wherever that can be found."""

import linecache

import pytest

from rlhf.checkpoint.code_digest import code_digest

SCORE = "def score(text):\n    return len(text) + 1\n"


@pytest.fixture(params=["file", "notebook"])
def define(request, tmp_path, monkeypatch):
    def define(text, name="score"):
        path = str(tmp_path / "reward.py")
        if request.param == "file":
            (tmp_path / "reward.py").write_text(text)
            linecache.cache.pop(path, None)  # Two writes may fall in one tick of the file's clock.
        else:  # as IPython keeps a cell
            monkeypatch.setitem(linecache.cache, path, (0, None, text.splitlines(True), path))
        namespace = {}
        exec(compile(text, path, "exec"), namespace)
        return namespace[name]

    return define


def test_the_bytecode_of_another_python_is_no_change(define):
    function = define(SCORE)
    digest = code_digest(function)
    function.__code__ = function.__code__.replace(co_code=(lambda text: -text).__code__.co_code)
    assert code_digest(function) == digest


def test_comments_layout_and_the_name_are_no_change_and_an_operator_is(define):
    digest = code_digest(define(SCORE))
    tidied = "# A note\ndef size(text: str):\n    return (len( text )+1)  # why\n"
    assert code_digest(define(tidied, "size")) == digest
    assert code_digest(define(SCORE.replace("+", "-"))) != digest


def test_what_shares_a_line_with_a_lambda_is_no_part_of_it(define):
    digest = code_digest(define("steps, score = 2, lambda text: len(text)"))
    assert code_digest(define("steps, score = 3, lambda text: len(text)")) == digest
    first, second = define("score = lambda n: n + 1, lambda n: n - 1")
    assert code_digest(first) != code_digest(second)


def test_a_function_without_source_is_still_told_from_another():
    digests = [code_digest(eval(f"lambda n: n {sign} 1")) for sign in "++-"]
    assert digests[0] == digests[1] != digests[2]
