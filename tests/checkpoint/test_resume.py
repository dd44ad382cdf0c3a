"""A run that is stopped and repeated equals one that never stopped. A changed one is refused."""

import json
import shutil

import pytest

from rlhf.checkpoint import tensors
from rlhf.config.recipes import algorithm_files
from tests.helpers import choosing, tiny
from tests.helpers.running import ROOT
from tests.helpers.wandb_files import wandb_records
from tests.release.test_stored_formats import assert_reproduces

STATEFUL = [
    "kl.coef=0.1",
    "kl.target=0.05",
    "kl.horizon=20",
    "optim.schedule=cosine",
    "update.minibatches=2",
]
EACH_STEP = ["checkpoint.every=1", "eval.every=0"]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["critic.kind=separate", "critic.warmup_steps=3"],
        ["critic.kind=separate", "model.lora.rank=2"],
    ],
    ids=["shared", "separate", "lora"],
)
def test_six_steps_in_three_goes_are_bit_identical(runs, crash_after, options):
    options = [
        *STATEFUL,
        *options,
        "run.steps=6",
        "checkpoint.every=2",
        "eval.every=3",
        "checkpoint.best=null",
    ]
    crash_after(3, *options)
    crash_after(4, *options)
    resumed = runs.train(*options, name="run")
    assert "Resuming after step 4" in resumed.output
    assert len(set(resumed.column("kl/coef"))) > 2
    resumed.assert_identical(runs.train(*options))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", algorithm_files())
def test_every_algorithm_extends_a_finished_run_bit_identically(runs, algorithm, tmp_path):
    options = [f"algorithm={algorithm}", "update.minibatches=2", "eval.every=0"]
    if algorithm == "distill":
        options.append(f"teacher.name={tiny.save_model(tmp_path / 'teacher', seed=3)}")
    runs.train(*options, "run.steps=1", name="run")
    runs.train(*options, name="run").assert_identical(runs.train(*options))


@pytest.mark.slow
def test_a_resume_at_the_end_of_the_data_goes_on_into_the_next_epoch(runs, tmp_path):
    options = [
        f"data.path={tiny.write_rows(tmp_path / 'few.jsonl', tiny.toy_rows(8))}",
        "rollout.prompts=4",
        *EACH_STEP,
    ]
    runs.train(*options, name="run")
    extended = runs.train(*options, "run.steps=4", name="run")
    prompts = [sample["prompt"] for sample in extended.samples]
    epoch = sorted(row["prompt"] for row in tiny.toy_rows(8))
    assert sorted(prompts[:8]) == epoch
    assert sorted(prompts[8:]) == epoch


@pytest.mark.slow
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
    model = tiny.save_model(tmp_path / "other", seed=1)
    data = tiny.write_rows(tmp_path / "d.jsonl", tiny.toy_rows(9))
    before = contents(runs.train(name="run").path)
    assert message in runs.refusal("run.steps=3", change.format(model=model, data=data), name="run")
    assert contents(tmp_path / "run") == before


def test_data_edited_in_place_is_noticed(runs, tmp_path):
    data = f"data.path={tiny.write_rows(tmp_path / 'd.jsonl', tiny.toy_rows(9))}"
    runs.train(data, name="run")
    tiny.write_rows(tmp_path / "d.jsonl", tiny.toy_rows(10)[1:])
    assert "not what the run began with" in runs.refusal(data, "run.steps=3", name="run")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["tensors-000.safetensors", "state.json"])
@pytest.mark.parametrize("damage", ["cut", "deleted", "altered"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_says_so(runs, file, damage):
    victim = runs.train(*EACH_STEP, name="run").checkpoints[-1] / file
    content = bytearray(victim.read_bytes())
    if damage == "deleted":
        victim.unlink()
    elif damage == "cut":
        victim.write_bytes(content[:-9])
    else:
        content[-9] ^= 1
        victim.write_bytes(content)
    resumed = runs.train(*EACH_STEP, "run.steps=3", name="run")
    assert "is damaged" in resumed.output
    assert "Resuming after step 1" in resumed.output
    resumed.assert_identical(runs.train(*EACH_STEP, "run.steps=3"))


@pytest.mark.slow
def test_a_damaged_only_checkpoint_is_an_error_not_a_fresh_start(runs):
    (runs.train(name="run").checkpoints[-1] / "tensors-000.safetensors").unlink()
    assert "There is no earlier one" in runs.refusal("run.steps=3", name="run")


@pytest.mark.slow
def test_a_named_checkpoint_starts_a_branch_in_a_new_folder(runs, monkeypatch):
    monkeypatch.setattr(tensors, "_FILE_BYTES", 30_000)
    trunk = runs.train(*EACH_STEP)
    assert len(list(trunk.checkpoints[0].glob("*.safetensors"))) > 3
    branch = [*EACH_STEP, f"run.resume={trunk.checkpoints[0]}"]
    runs.train(*branch, name="branch").assert_identical(trunk)
    assert "Resuming after step 2" in runs.train(*branch, "run.steps=3", name="branch").output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "change"),
    [("apo", "rollout.prompts=2"), ("dapo", "algorithm.resample_rounds=20")],
)
def test_a_resume_may_change_how_much_is_sampled(runs, algorithm, change):
    runs.train(f"algorithm={algorithm}", name="run")
    resumed = runs.train(f"algorithm={algorithm}", change, "run.steps=3", name="run")
    assert resumed.column("step") == [0, 1, 2, 3]


def test_format_version_1_still_opens(runs, tmp_path, monkeypatch):
    """The fixture is a run of two steps. Never write it anew: later formats must open it."""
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
    assert_reproduces(run.metrics[-1], json.loads((tmp_path / "step-3.json").read_text()))


def test_a_newer_format_is_refused(runs):
    state = runs.train(name="run").checkpoints[-1] / "state.json"
    state.write_text(state.read_text().replace('"format": 2', '"format": 3'))
    assert "newer rlhf" in runs.refusal(name="run")


@pytest.mark.slow
def test_wandb_goes_on_in_the_same_run_on_our_step_axis(runs, crash_after, tmp_path):
    options = ["wandb.mode=offline", "run.steps=5", "checkpoint.every=2", "eval.every=0"]
    crash_after(3, *options)
    (tmp_path / "run/wandb").rename(tmp_path / "first")
    runs.train(*options, name="run")
    ids = set()
    steps = []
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


@pytest.mark.slow
def test_a_choice_run_is_extended_with_other_settings_than_its_supervised_start_had(runs, tmp_path):
    options = choosing.shopping(tmp_path / "encoder")
    run = runs.train(*options, "run.steps=1", name="run")
    start = contents(run.path / "start/final")
    extended = runs.train(*options, "kl.coef=0.3", "run.steps=2", name="run")
    assert extended.column("step")[-1] == 2
    assert contents(run.path / "start/final") == start
