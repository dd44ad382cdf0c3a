"""The commands print nothing of other libraries', which all write to stderr."""

import json

import pytest

from tests.helpers import launching

# A library speaks once, as it is imported, so this takes a new process.
PROGRAM = """
import json, os, sys
from rlhf.__main__ import main
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
sys.exit(any(main(command) for command in json.loads(sys.argv[1])))
"""


@pytest.mark.slow
def test_default_runs_and_their_exports_leave_stderr_empty(runs, tmp_path):
    commands = []
    for rank, merge in ((0, []), (2, ["--merge"])):
        arguments, path = runs.arguments(f"model.lora.rank={rank}", "run.steps=1")
        commands += [["train", *arguments], ["export", f"{path}", f"{path}-export", *merge]]
    assert launching.run(["-c", PROGRAM, json.dumps(commands)]) == ""
    assert len(list(tmp_path.glob("*-export/model.safetensors"))) == 2
