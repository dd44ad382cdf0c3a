"""What a run shows in a terminal and in a notebook."""

import nbformat
import pytest
from nbclient import NotebookClient

from rlhf.tracking.console import before_and_after
from tests.helpers.running import ROOT

CELL = """
import logging
from rlhf.tracking.console import Handler
from rlhf.utils.progress import Progress

logger = logging.getLogger("example")
logger.addHandler(Handler())
logger.setLevel(logging.INFO)
progress = Progress()
shown = progress.shown()
shown.__enter__()  # Leaving it would clear the line.
for step in (1, 2):
    progress.begin_step(step, 3)
    with progress.phase("sample"):
        logger.info("line %d", step)
"""


def test_the_step_line_shows_each_reward_term(runs):
    run = runs.train(
        "reward.terms.short.function=builtin:length",
        "reward.terms.varied.function=tests.helpers.tiny:varied",
    )
    metrics = run.metrics[-1]
    terms = f"(short {metrics['reward/short']:.3f}, varied {metrics['reward/varied']:.3f})"
    assert f"step 2/2  reward {metrics['reward/mean']:6.3f}  {terms}  kl" in run.output


def test_before_and_after_pairs_the_responses_by_their_prompt():
    first = [{"prompt": "gone", "response": "x"}, {"prompt": "kept", "response": "old"}]
    last = [{"prompt": "kept", "response": "new"}, {"prompt": "kept", "response": "second"}]
    lines = before_and_after(first, last).split()
    assert lines == ["prompt:", "kept", "before:", "old", "after:", "new"]


@pytest.mark.slow
def test_a_notebook_shows_one_status_line_that_is_updated_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, timeout=120).execute()
    status, *streams = notebook.cells[0].outputs
    assert status.data == {"text/plain": "step 2/3  sample"}
    assert "".join(stream.text for stream in streams) == "line 1\nline 2\n"
