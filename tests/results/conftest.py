import json

import pytest

from rlhf.__main__ import main

EACH_STEP = ["checkpoint.every=1", "eval.every=1", "optim.lr=0.03"]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run `rlhf ...` in this process, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        exit_status = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return output

    return run


@pytest.fixture
def score(capsys):
    def scores(*arguments):
        assert main(["evaluate", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return scores
