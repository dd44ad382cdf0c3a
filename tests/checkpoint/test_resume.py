"""A run that is stopped and repeated is the run that was never stopped, and a changed one is refused."""

import json
import shutil
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from rlhf.checkpoint import formats as checkpoints
from rlhf.config.recipes import algorithm_files
from rlhf.training.loop import TrainingLoop
from tests.helpers import tiny
from tests.helpers.running import ROOT

STATEFUL = [
    "kl.coef=0.1",
    "kl.target=0.05",
    "kl.horizon=20",
    "optim.schedule=cosine",
    "update.minibatches=2",
]
EACH_STEP = ["checkpoint.every=1", "eval.every=0"]


class Crash(BaseException):
    """Unlike an error, it leaves the run no chance to save."""


def crash_after(runs, monkeypatch, last_step, *overrides):
    step = TrainingLoop.step

    def crashing(trainer):
        if trainer.state.step == last_step:
            raise Crash
        step(trainer)

    with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
        patch.setattr(TrainingLoop, "step", crashing)
        runs.train(*overrides, name="run")


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["critic.kind=separate", "critic.warmup_steps=3"],
        ["critic.kind=separate", "model.lora.rank=2"],
    ],
    ids=["shared", "separate", "lora"],
)
def test_six_steps_in_three_goes_are_bit_identical(runs, monkeypatch, options):
    options = [
        *STATEFUL,
        *options,
        "run.steps=6",
        "checkpoint.every=2",
        "eval.every=3",
        "checkpoint.best=null",
    ]
    crash_after(runs, monkeypatch, 3, *options)
    crash_after(runs, monkeypatch, 4, *options)
    resumed = runs.train(*options, name="run")
    assert "Resuming after step 4" in resumed.output
    assert len(set(resumed.column("kl/coef"))) > 2
    resumed.assert_identical(runs.train(*options))


@pytest.mark.parametrize("algorithm", algorithm_files())
def test_every_algorithm_extends_a_finished_run_bit_identically(runs, algorithm):
    options = [f"algorithm={algorithm}", "update.minibatches=2", "eval.every=0"]
    runs.train(*options, "run.steps=1", name="run")
    runs.train(*options, name="run").assert_identical(runs.train(*options))


def test_a_resume_at_the_end_of_the_data_goes_on_into_the_next_epoch(runs, tmp_path):
    options = [
        f"data.path={tiny.write_rows(tmp_path / 'few.jsonl', tiny.toy_rows(8))}",
        "rollout.prompts=4",
        *EACH_STEP,
    ]
    runs.train(*options, name="run")
    prompts = [
        sample["prompt"] for sample in runs.train(*options, "run.steps=4", name="run").samples
    ]
    assert (
        sorted(prompts[:8])
        == sorted(prompts[8:])
        == sorted(row["prompt"] for row in tiny.toy_rows(8))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("algorithm=rloo", "algorithm.name was ppo, now rloo"),
        ("model.lora.rank=2", "model.lora.rank was 0, now 2"),
        ("critic.kind=separate", "critic.kind was shared, now separate"),
        ("model.name={model}", "model.name was"),
        ("data.path={data}", "data.path was"),
        ("run.resume=never", "already holds a run"),
        ("run.steps=1", "past run.steps=1"),
    ],
)
def test_a_changed_run_is_refused_by_name_and_loses_nothing(runs, tmp_path, change, message):
    model, data = (
        tiny.save_model(tmp_path / "other", seed=1),
        tiny.write_rows(tmp_path / "d.jsonl", tiny.toy_rows(9)),
    )
    before = contents(runs.train(name="run").path)
    assert message in runs.refusal("run.steps=3", change.format(model=model, data=data), name="run")
    assert contents(tmp_path / "run") == before


def test_data_edited_in_place_is_noticed(runs, tmp_path):
    data = f"data.path={tiny.write_rows(tmp_path / 'd.jsonl', tiny.toy_rows(9))}"
    runs.train(data, name="run")
    tiny.write_rows(tmp_path / "d.jsonl", tiny.toy_rows(10)[1:])
    assert "not what the run began with" in runs.refusal(data, "run.steps=3", name="run")


@pytest.mark.parametrize("file", ["tensors-000.safetensors", "state.json"])
@pytest.mark.parametrize("damage", ["cut", "deleted", "altered"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_says_so(runs, file, damage):
    victim = runs.train(*EACH_STEP, name="run").checkpoints[-1] / file
    content = victim.read_bytes()
    victim.unlink()
    if damage != "deleted":
        victim.write_bytes(
            content[:-9]
            if damage == "cut"
            else content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        )
    resumed = runs.train(*EACH_STEP, "run.steps=3", name="run")
    assert "is damaged" in resumed.output
    assert "Resuming after step 1" in resumed.output
    resumed.assert_identical(runs.train(*EACH_STEP, "run.steps=3"))


def test_a_damaged_only_checkpoint_is_an_error_not_a_fresh_start(runs):
    (runs.train(name="run").checkpoints[-1] / "tensors-000.safetensors").unlink()
    assert "There is no earlier one" in runs.refusal("run.steps=3", name="run")


def test_the_newest_and_the_best_checkpoints_are_kept(runs):
    run = runs.train(
        "run.steps=6", "checkpoint.every=1", "eval.every=1", "eval.temperature=1", "optim.lr=3e-2"
    )
    scores = run.column("eval/reward")[1:]
    best = 1 + scores.index(max(scores))
    assert best < 5
    assert [int(path.name[5:]) for path in run.checkpoints] == [best, 5, 6]


def test_a_named_checkpoint_starts_a_branch_in_a_new_folder(runs, monkeypatch):
    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 30_000)
    trunk = runs.train(*EACH_STEP)
    assert len(list(trunk.checkpoints[0].glob("*.safetensors"))) > 3
    branch = [*EACH_STEP, f"run.resume={trunk.checkpoints[0]}"]
    runs.train(*branch, name="branch").assert_identical(trunk)
    assert "Resuming after step 2" in runs.train(*branch, "run.steps=3", name="branch").output


@pytest.mark.parametrize(
    ("algorithm", "change"),
    [("apo", "rollout.prompts=2"), ("dapo", "algorithm.resample_rounds=20")],
)
def test_a_resume_may_change_how_much_is_sampled(runs, algorithm, change):
    runs.train(f"algorithm={algorithm}", name="run")
    assert runs.train(f"algorithm={algorithm}", change, "run.steps=3", name="run").column(
        "step"
    ) == [0, 1, 2, 3]


def test_format_version_1_still_opens(runs, tmp_path, monkeypatch):
    """The fixture is a run of two steps. Never write it anew: a later format must go on opening it."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run = runs.train(
        "+recipe=run/config.yaml",
        "run.steps=3",
        "reward.function=tests.helpers.tiny:varied",
        name="run",
    )
    assert "Resuming after step 2" in run.output
    assert run.column("step") == [0, 1, 2, 3]
    expected = json.loads((tmp_path / "step-3.json").read_text())
    assert {name: run.metrics[-1][name] for name in expected} == pytest.approx(
        expected, rel=1e-3, abs=1e-5
    )


def test_a_newer_format_is_refused(runs):
    state = runs.train(name="run").checkpoints[-1] / "state.json"
    state.write_text(state.read_text().replace('"format": 1', '"format": 2'))
    assert "newer rlhf" in runs.refusal(name="run")


def wandb_records(file):
    """After 7 bytes, the file is a LevelDB log: fragments of records in blocks of 32 KiB."""
    content, at, records = file.read_bytes(), 7, []
    while at + 7 <= len(content):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        _, length, kind = struct.unpack_from("<IHB", content, at)
        records += [b""] if kind in (1, 2) else []
        records[-1] += content[at + 7 : at + 7 + length]
        at += 7 + length
    return [Record.FromString(record) for record in records]


def test_wandb_goes_on_in_the_same_run_on_our_step_axis(runs, monkeypatch, tmp_path):
    options = ["wandb.mode=offline", "run.steps=5", "checkpoint.every=2", "eval.every=0"]
    crash_after(runs, monkeypatch, 3, *options)
    (tmp_path / "run/wandb").rename(tmp_path / "first")
    runs.train(*options, name="run")
    ids, steps = set(), []
    for folder in ("first", "run/wandb"):
        records = wandb_records(next((tmp_path / folder).glob("offline-run-*/*.wandb")))
        ids |= {record.run.run_id for record in records if record.HasField("run")}
        assert any(record.metric.step_metric == "step" for record in records)
        items = (item for record in records for item in record.history.item)
        steps.append(
            [int(item.value_json) for item in items if "step" in (item.key, *item.nested_key)]
        )
    assert len(ids) == 1
    assert steps == [[1, 2, 3], [3, 4, 5]]
