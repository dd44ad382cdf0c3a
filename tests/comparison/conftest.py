import json

import pytest

from rlhf import compare


@pytest.fixture
def command(capsys):
    """Run `rlhf compare`. It returns the JSON with --json, and otherwise all that was printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = compare.main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert found == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run
