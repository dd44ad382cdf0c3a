import json

import pytest

from rlhf.__main__ import main

EACH_STEP = ["checkpoint.every=1", "eval.every=1", "optim.lr=0.03"]


@pytest.fixture
def command(capsys):
    """Run `rlhf ...` in this process, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        exit_status = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return output

    return run


@pytest.fixture
def score(command):
    return lambda *arguments: json.loads(command("evaluate", *arguments).splitlines()[-1])
