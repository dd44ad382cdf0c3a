"""Logs are searched and cut in place, whatever a kill or an editor left in them."""

import json
import os

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.checkpoint import logs

JUNK = [b"", b"\n", b"\r\n", b"\0" * 50, b"\0\0\n", b'{"step": 3, "te', b"\xff\xfe\n", b"7\n"]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    steps=st.lists(st.integers(0, 9), max_size=20).map(sorted),
    junk=st.sampled_from(JUNK),
    line_end=st.sampled_from([b"\n", b"\r\n", b"\n\n"]),
    last_kept=st.integers(-1, 10),
)
def test_searching_and_cutting_agree_with_filtering_a_list(
    tmp_path_factory, steps, junk, line_end, last_kept
):
    path = tmp_path_factory.getbasetemp() / "log.jsonl"
    rows = [{"step": step, "text": "é\n" * index} for index, step in enumerate(steps)]
    path.write_bytes(b"".join(json.dumps(row).encode() + line_end for row in rows) + junk)

    assert logs.last_step(path) == max(steps, default=-1)
    later = [row for row in rows if row["step"] > last_kept]
    assert list(logs.read_log(path, from_step=last_kept + 1)) == later

    logs.cut_after(path, last_kept)
    logs.append_rows(path, [{"step": 11}])
    kept = [row for row in rows if row["step"] <= last_kept]
    assert list(logs.read_log(path)) == [*kept, {"step": 11}]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [b"\n\n", b"\n\0\0\0\0", b"\n\0\0\n", b'\n{"step": 3, "r', b""])
def test_a_run_resumes_whatever_its_logs_end_with(runs, ending):
    first = runs.train(name="run")
    metrics = first.metrics
    samples = first.samples
    for log in (first.path / "metrics.jsonl", first.path / "samples.jsonl"):
        log.write_bytes(log.read_bytes().removesuffix(b"\n") + ending)

    resumed = runs.train("run.steps=3", name="run")

    lines = (resumed.path / "metrics.jsonl").read_bytes().splitlines()
    assert [json.loads(line) for line in lines] == [*metrics, resumed.metrics[3]]
    assert resumed.samples[: len(samples)] == samples


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs I/O counters")
def test_a_resume_neither_reads_nor_rewrites_a_long_log(runs, crash_after):
    options = ["checkpoint.every=2", "eval.every=0", "run.steps=4"]
    crash_after(3, *options)
    log = runs.folder / "run/samples.jsonl"
    first_row = log.read_bytes().splitlines(keepends=True)[0]
    log.write_bytes(first_row * (40_000_000 // len(first_row)) + log.read_bytes())
    inode = log.stat().st_ino

    before = psutil.Process().io_counters()
    with runs.trainer(*options, name="run"):
        after = psutil.Process().io_counters()

    assert logs.last_step(log) == 2
    assert log.stat().st_ino == inode
    assert after.read_chars - before.read_chars < 10_000_000
    assert after.write_chars - before.write_chars < 1_000_000


@pytest.mark.slow
def test_a_backup_made_of_hard_links_is_not_cut_with_the_log(runs, crash_after):
    options = ["checkpoint.every=2", "eval.every=0", "run.steps=4"]
    crash_after(3, *options)
    backup = runs.folder / "backup.jsonl"
    os.link(runs.folder / "run/metrics.jsonl", backup)
    content = backup.read_bytes()
    runs.train(*options, name="run")
    assert backup.read_bytes() == content
