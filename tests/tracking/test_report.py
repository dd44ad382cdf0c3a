"""The HTML report, and the command that writes it."""

import json
import os
import shutil
import subprocess

import psutil
import pytest

from rlhf import report
from rlhf.checkpoint.logs import read_log
from rlhf.tracking.run_summary import read_run
from tests.helpers import launching

MARKUP = "</script><b id=bold>x</b><script>document.title='ran'</script>"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
BROWSER_FLAGS = [
    "--headless",
    "--no-first-run",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--enable-logging=stderr",
    "--virtual-time-budget=3000",
    "--dump-dom",
]


def append_rows(path, rows):
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_run(folder, steps, config="run: {steps: 1}"):
    """Write the logs of a run with 32 samples a step, and an evaluation every 100 steps."""
    folder.mkdir()
    (folder / "config.yaml").write_text(config)
    for step in range(1, steps + 1):
        sample = {"step": step, "prompt": "p", "response": "r" * 500, "reward": 1, "extras": {}}
        metrics = {"step": step, "response/length": step}
        samples = [sample | {"split": "train"}] * 32
        if step % 100 == 0:
            metrics["eval/length"] = 1
            samples.append(sample | {"split": "eval"})
        append_rows(folder / "samples.jsonl", samples)
        append_rows(folder / "metrics.jsonl", [metrics])
    return folder


def bytes_read_by(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


def test_the_report_shows_samples_from_the_first_step_to_the_last(tmp_path):
    summary = read_run(write_run(tmp_path / "run", steps=200))
    assert list(summary.training_samples) == [1, 23, 45, 67, 89, 111, 133, 155, 177, 200]
    assert {step: len(rows) for step, rows in summary.evaluation_samples.items()} == {
        100: 1,
        200: 1,
    }


@pytest.mark.slow
def test_a_resumed_run_does_not_read_its_old_samples_or_traces(runs):
    run = runs.train("run.steps=2", "eval.every=0", name="run")
    for log in (run.path / "samples.jsonl", run.path / "traces.jsonl"):
        first, *others = log.read_text().splitlines(keepends=True)
        log.write_text(first * (20_000_000 // len(first)) + "".join(others))
    assert bytes_read_by(lambda: runs.train("run.steps=3", "eval.every=0", name="run")) < 15e6


def test_a_log_with_a_damaged_end_still_gives_a_report(tmp_path):
    folder = write_run(tmp_path / "run", steps=3)
    for log in folder.glob("*.jsonl"):
        log.write_bytes(log.read_bytes() + b'\n\0\0\0\n{"step": 4, "rew')
    summary = read_run(folder)
    assert summary.step == 3
    assert list(summary.training_samples) == [1, 2, 3]


def test_escapes_in_a_runs_name_are_shown_as_text(tmp_path, capsys):
    folder = write_run(tmp_path / "a\x1b]0;title\x07", steps=1)
    assert report.main([str(folder)]) == 0
    assert report.main([str(folder / "missing")]) == 2
    for shown in (*capsys.readouterr(), (folder / "report.html").read_text()[:5000]):
        assert "\x1b" not in shown
        assert r"a\x1b]0;title\x07" in shown


def test_a_credential_in_an_older_runs_config_stays_out_of_the_report(tmp_path):
    folder = write_run(tmp_path / "run", steps=1, config="env: {kwargs: {api_key: sk-stored-raw}}")
    assert report.main([str(folder)]) == 0
    assert "<td>env.kwargs.api_key<td>???" in (folder / "report.html").read_text()


@pytest.mark.parametrize("config", ["", "[unclosed"])
def test_a_folder_whose_config_is_not_a_runs_is_refused(tmp_path, config, capsys):
    assert report.main([str(write_run(tmp_path / "run", steps=1, config=config))]) == 2
    assert "config.yaml" in capsys.readouterr().err


@pytest.fixture
def report_with_markup(runs):
    """The report of a run whose tokens, logged values and metric names hold markup."""
    run = runs.train()
    trace = next(read_log(run.path / "traces.jsonl"))
    trace |= {"step": 3, "tokens": [[MARKUP, 1, 1]], "extras": {MARKUP: MARKUP}}
    append_rows(run.path / "traces.jsonl", [trace])
    metrics = [{"step": step, "response/length": 1, f"reward/{MARKUP}": step} for step in (3, 4)]
    append_rows(run.path / "metrics.jsonl", metrics)
    assert report.main([str(run.path)]) == 0
    return run.path / "report.html"


def test_markup_is_escaped_in_the_report(report_with_markup):
    page = report_with_markup.read_text()
    assert "&lt;b id=bold&gt;x&lt;/b&gt;" in page
    assert "<b id=bold>" not in page


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_a_browser_draws_the_report_and_shows_markup_as_text(report_with_markup, tmp_path):
    command = [BROWSER, *BROWSER_FLAGS, f"--user-data-dir={tmp_path}/profile"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append(report_with_markup.as_uri())
    page = subprocess.run(
        command, capture_output=True, text=True, timeout=launching.TIMEOUT, check=True
    )
    assert "CONSOLE" not in page.stderr
    assert 'class="js-plotly-plot"' in page.stdout
    assert "&lt;b id=bold&gt;x" in page.stdout
    assert '<b id="bold">' not in page.stdout
    assert "<title>ran" not in page.stdout
