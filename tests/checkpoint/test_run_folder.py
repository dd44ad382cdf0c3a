"""No command destroys what an earlier one stored, wherever its checkpoints have been moved."""

import json
import shutil

import pytest
import transformers

import rlhf
from rlhf import export, report
from rlhf.checkpoint import formats
from rlhf.checkpoint.logs import read_log
from rlhf.checkpoint.run_folder import export_config
from tests.helpers import tiny
from tests.helpers.running import Run

KEEP_ALL = ["checkpoint.every=1", "checkpoint.keep=9", "eval.every=0"]


def weights(final):
    return (final / "model.safetensors").read_bytes()


def only_set_aside(run):
    """Return the one folder in which logs were set aside."""
    (log,) = run.path.glob("set-aside/*/metrics.jsonl")
    return log.parent


def snapshot(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def strip_origin(checkpoint):
    """Make a checkpoint like those of release 0.1, which say nothing of their logs."""
    content = json.loads((checkpoint / "state.json").read_text())
    del content["sha256"], content["state"]["origin"]
    content["sha256"] = formats._json_digest(content)
    (checkpoint / "state.json").write_text(json.dumps(content))


@pytest.mark.slow
@pytest.mark.parametrize("has_origin", [True, False])
def test_logs_stay_whole_when_the_checkpoints_are_moved_and_linked_back(runs, has_origin):
    first = runs.train(name="run")
    metrics = first.metrics
    samples = first.samples
    if not has_origin:
        strip_origin(first.checkpoints[-1])
    (first.path / "checkpoints").rename(runs.folder / "other-disk")
    (first.path / "checkpoints").symlink_to(runs.folder / "other-disk")

    extended = runs.train("run.steps=3", name="run")

    assert extended.metrics[:3] == metrics
    assert extended.samples[: len(samples)] == samples
    assert not list(extended.path.glob("set-aside/*/*.jsonl"))


def test_a_link_to_checkpoints_that_are_gone_is_refused(runs, crash_after):
    crash_after(1, *KEEP_ALL)
    shutil.rmtree(runs.folder / "run/checkpoints")
    (runs.folder / "run/checkpoints").symlink_to(runs.folder / "unmounted")
    assert "which is not there" in runs.refusal(*KEEP_ALL, name="run")


@pytest.mark.slow
def test_pruning_a_linked_checkpoint_leaves_its_target(runs):
    (checkpoint,) = runs.train("eval.every=0", name="run").checkpoints
    archived = checkpoint.rename(runs.folder / "archived")
    checkpoint.symlink_to(archived)
    run = runs.train("eval.every=0", "checkpoint.keep=1", "run.steps=3", name="run")
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-000003"]
    assert formats.verify(archived).step == 2


@pytest.mark.slow
@pytest.mark.parametrize("has_origin", [True, False])
def test_a_rollback_can_be_undone_from_what_it_set_aside(runs, has_origin):
    first = runs.train(*KEEP_ALL, "run.steps=3", name="run")
    metrics = first.metrics
    export = weights(first.path / "final")
    other_way = runs.train(
        *KEEP_ALL, f"run.resume={first.checkpoints[0]}", "run.steps=4", "optim.lr=0.01", name="run"
    )
    other_metrics = other_way.metrics
    aside = only_set_aside(first)
    assert weights(aside / "final") == export
    if not has_origin:
        strip_origin(aside / "step-000003")

    undone = runs.train(*KEEP_ALL, f"run.resume={aside}/step-000003", "run.steps=4", name="run")

    assert undone.metrics[:3] == metrics
    undone.assert_identical(runs.train(*KEEP_ALL, "run.steps=4"))
    assert other_metrics in [Run(path).metrics for path in first.path.glob("set-aside/*")]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run", "branch"])
def test_a_copy_of_a_checkpoint_finds_its_logs(runs, folder):
    first = runs.train(*KEEP_ALL, name="run")
    first_row = first.metrics[0]
    copy = shutil.copytree(first.checkpoints[0], runs.folder / "deep/inside/backup")
    resumed = runs.train(*KEEP_ALL, f"run.resume={copy}", name=folder)
    assert resumed.metrics[0] == first_row
    assert resumed.column("step") == [1, 2]


@pytest.mark.slow
def test_a_copy_does_not_take_the_logs_of_a_run_that_has_since_replaced_its_own(runs):
    first = runs.train(*KEEP_ALL, name="run")
    copy = shutil.copytree(first.checkpoints[0], runs.folder / "backup")
    shutil.rmtree(first.path)
    runs.train(*KEEP_ALL, "optim.lr=0.01", name="run")
    branch = runs.train(*KEEP_ALL, f"run.resume={copy}")
    assert "were not found" in branch.output
    assert branch.column("step") == [2]


@pytest.mark.slow
def test_a_checkpoint_of_another_run_is_not_taken_for_the_folders_own(runs):
    run = runs.train(*KEEP_ALL, "run.steps=1", name="run")
    stranger = runs.train(*KEEP_ALL).checkpoints[-1]
    shutil.copytree(stranger, run.path / "checkpoints" / stranger.name)
    assert "saved by another run" in runs.refusal(*KEEP_ALL, name="run")


@pytest.mark.slow
def test_an_export_past_the_last_checkpoint_is_set_aside_with_its_logs(runs):
    runs.train(name="run")
    longer = runs.train("run.steps=4", "checkpoint.every=0", name="run")
    metrics = longer.metrics
    export = weights(longer.path / "final")

    repeated = runs.train(name="run")

    aside = only_set_aside(repeated)
    assert str(aside) in repeated.output
    assert Run(aside).metrics == metrics
    assert weights(aside / "final") == export
    assert repeated.column("step") == [0, 1, 2]


@pytest.mark.slow
def test_rows_logged_after_the_last_checkpoint_are_set_aside(runs, crash_after):
    crash_after(3, "checkpoint.every=2", "eval.every=0", "run.steps=4")
    third_row = Run(runs.folder / "run").metrics[2]
    shorter = runs.train("eval.every=0", name="run")
    assert list(read_log(only_set_aside(shorter) / "metrics.jsonl")) == [third_row]


@pytest.mark.slow
def test_the_logs_of_a_run_that_never_saved_are_set_aside(runs, crash_after):
    crash_after(1)
    metrics = Run(runs.folder / "run").metrics
    assert Run(only_set_aside(runs.train(name="run"))).metrics == metrics


@pytest.mark.slow
@pytest.mark.parametrize("keep", [1, 9])
def test_a_repeated_rollback_goes_on_from_where_it_stopped(runs, crash_after, keep):
    first = runs.train(*KEEP_ALL, name="run")
    options = [*KEEP_ALL, f"checkpoint.keep={keep}", "run.steps=5"]
    crash_after(4, *options, f"run.resume={first.checkpoints[0]}")
    repeated = runs.train(*options, f"run.resume={first.path}/checkpoints/step-000001/", name="run")
    assert "Resuming after step 4" in repeated.output
    assert repeated.column("step") == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_run_folder_named_as_the_checkpoint_gets_the_checkpoints_path(runs):
    trunk = runs.train()
    assert str(trunk.checkpoints[-1]) in runs.refusal(f"run.resume={trunk.path}")


def test_a_run_folder_that_cannot_be_made_is_the_users_mistake(runs, tmp_path):
    (tmp_path / "file").write_text("Mine")
    assert "no folder that you may write in" in runs.refusal(name="file/run")


def test_a_folder_that_holds_something_else_is_left_alone(runs, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/thesis.tex").write_text("A thesis")
    assert "holds something else (thesis.tex)" in runs.refusal(name="run")
    assert [item.name for item in (tmp_path / "run").iterdir()] == ["thesis.tex"]


@pytest.mark.slow
def test_repeating_a_finished_command_writes_nothing(runs):
    run = runs.train("run.tensorboard=true", name="run")
    (run.path / "final/model.gguf").write_text("Converted by the user")
    before = snapshot(run.path)
    assert "had finished already" in runs.train("run.tensorboard=true", name="run").output
    assert snapshot(run.path) == before


@pytest.mark.slow
def test_a_finished_run_refuses_settings_that_no_step_would_use(runs):
    run = runs.train(name="run")
    before = snapshot(run.path)
    for change in ("optim.lr=0.03", "kl.coef=0.7", "eval.limit=1"):
        message = runs.refusal(change, name="run")
        assert f"{change.partition('=')[0]} was" in message
        assert "raise run.steps" in message
    assert snapshot(run.path) == before
    assert "had finished already" in runs.train("checkpoint.keep=5", name="run").output


@pytest.mark.slow
def test_an_extension_sets_the_finished_model_aside_with_its_settings(runs, crash_after):
    final = runs.train(name="run").path / "final"
    finished = weights(final)
    (final / "model.gguf").write_text("Converted by the user")
    longer = ["run.steps=4", "optim.lr=0.03", "checkpoint.every=1"]
    crash_after(3, *longer)
    assert weights(final) == finished
    assert export_config(final.parent)["optim"]["lr"] != 0.03

    extended = runs.train(*longer, name="run")

    (earlier,) = extended.path.glob("set-aside/*/final")
    assert str(earlier) in extended.output
    assert weights(earlier) == finished != weights(final)
    assert (earlier / "model.gguf").exists()
    assert not (final / "model.gguf").exists()
    assert export_config(earlier.parent)["optim"]["lr"] != 0.03
    assert export.main([str(earlier), str(runs.folder / "export")]) == 0


@pytest.mark.slow
def test_pruning_deletes_only_the_runs_own_files(runs):
    options = [*KEEP_ALL, "checkpoint.keep=1"]
    run = runs.train(*KEEP_ALL, name="run")
    first, second = run.checkpoints
    shutil.rmtree(first)
    shutil.copytree(runs.train(*KEEP_ALL, "run.steps=1").checkpoints[0], first)
    theirs = [
        second / "notes.txt",
        second / "tensors-backup.safetensors",
        run.path / "checkpoints/step-3/notes.txt",
        run.path / "checkpoints/step-000004/notes.txt",
        run.path / "checkpoints/.step-000003.partial",
        run.path / ".final.previous/notes.txt",
    ]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("Mine")

    runs.train(*options, "run.steps=5", name="run")

    assert [file.read_text() for file in theirs] == ["Mine"] * len(theirs)
    assert sorted(second.iterdir()) == theirs[:2]
    assert formats.verify(first).step == 1
    assert formats.saved_steps(run.path) == [1, 5]


@pytest.mark.slow
def test_a_report_replaces_nothing_but_a_report(runs):
    run = runs.train()
    (runs.folder / "mine.html").write_text("<!doctype html>")
    before = snapshot(runs.folder)
    for taken in (
        run.path,
        run.path / "final",
        run.path / "config.yaml",
        runs.folder / "mine.html",
    ):
        assert report.main([str(run.path), "--output", f"{taken}/"]) == 2
    assert snapshot(runs.folder) == before

    page = runs.folder / "new/page.html"
    assert report.main([str(run.path), "--output", str(page)]) == 0
    single = page.read_bytes()
    assert report.main([str(run.path), str(run.path), "--output", str(page)]) == 0
    assert page.read_bytes() != single


def test_a_refused_fit_leaves_the_users_folder_named_base(runs):
    base = tiny.save_model(runs.folder / "models/base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    before = snapshot(runs.folder / "models")
    recipe = runs.toy[0].removeprefix("+recipe=")
    with pytest.raises(rlhf.UserError, match="holds something else"):
        rlhf.fit(recipe, {"run.dir": runs.folder / "models"}, model=model)
    assert snapshot(runs.folder / "models") == before


@pytest.mark.slow
def test_a_checkpoint_that_another_run_began_from_is_not_pruned(runs):
    options = ["checkpoint.every=1", "checkpoint.keep=1", "eval.every=0"]
    (start,) = runs.train(*options, "run.steps=1", name="first").checkpoints
    runs.train(*options, "run.steps=1", f"model.name={start}", name="second")
    first = runs.train(*options, "run.steps=3", name="first")
    assert [path.name for path in first.checkpoints] == [start.name, "step-000003"]
    runs.train(*options, "run.steps=2", f"model.name={start}", name="second")
