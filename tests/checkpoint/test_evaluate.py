"""Evaluating a run or a checkpoint gives the figures that training logged for those weights."""

import json
import shutil

import pytest

from rlhf import evaluate
from tests.helpers import choosing, launching, tiny
from tests.helpers.running import Run, Runs

EACH_STEP = ["checkpoint.every=1", "eval.every=1", "run.steps=2", "optim.lr=0.03"]


@pytest.fixture
def score(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # The responses are saved there.

    def run_command(*arguments, status=0):
        capsys.readouterr()
        exit_status = evaluate.main(list(arguments))
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return json.loads(output.splitlines()[-1]) if status == 0 else output

    return run_command


def logged(run, step):
    """Return a step's evaluation, which must differ from every other step's to prove anything."""
    evaluations = [
        {name: value for name, value in row.items() if name.startswith("eval/")}
        for row in run.metrics
    ]
    assert evaluations.count(evaluations[step]) == 1
    return pytest.approx(evaluations[step], rel=1e-4, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("stage", ["toy", "sft", "reward_model"])
def test_a_checkpoint_and_a_run_score_what_training_logged(runs, score, stage, lora_rank):
    recipe = tiny.stage_of(runs.toy, stage)
    run = runs.train(recipe, *EACH_STEP, f"model.lora.rank={lora_rank}")
    assert score(recipe, f"run.resume={run.checkpoints[0]}") == logged(run, 1)
    assert score(recipe, f"run.dir={run.path}") == logged(run, 2)


@pytest.mark.slow
def test_a_dpo_checkpoint_scores_as_its_export_does(runs, score):
    recipe = tiny.stage_of(runs.toy, "dpo")
    run = runs.train(recipe, *EACH_STEP)
    exported = score(recipe, f"model.name={run.path}/final")
    assert score(f"run.dir={run.path}") == exported != score(recipe)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mlp", "encoder"])
def test_a_choice_policys_checkpoint_scores_what_training_logged(tmp_path, capsys, score, policy):
    recipe = choosing.CARTPOLE if policy == "mlp" else choosing.shopping(tmp_path / "encoder")
    run = Runs(recipe, tmp_path, capsys).train(*EACH_STEP, "critic.warmup_steps=0")
    assert score(f"run.resume={run.checkpoints[0]}") == logged(run, 1)


@pytest.mark.slow
def test_without_a_recipe_a_copy_of_a_checkpoint_brings_its_own_config(runs, score):
    run = runs.train(*EACH_STEP, "rollout.max_new_tokens=7")
    expected = logged(run, 1)
    copy = shutil.copytree(run.checkpoints[0], runs.folder / "copy")
    shutil.rmtree(run.path)
    assert score(f"run.resume={copy}") == expected


@pytest.mark.slow
def test_an_export_later_than_the_last_checkpoint_stands_for_the_run(runs, score):
    runs.train(*EACH_STEP, "run.steps=1", name="run")
    run = runs.train(*EACH_STEP, "checkpoint.every=0", name="run")
    assert score(f"run.dir={run.path}") == logged(run, 2)


@pytest.mark.slow
def test_a_branchs_config_stands_for_the_branch_unless_a_model_is_named(runs, score):
    trunk = runs.train(*EACH_STEP, "run.steps=1")
    branch = runs.train(*EACH_STEP, f"run.resume={trunk.checkpoints[0]}")
    recipe = f"+recipe={branch.path}/config.yaml"
    assert score(recipe) == logged(branch, 2)
    assert score(recipe, f"model.name={trunk.path}/final") == logged(branch, 1)


@pytest.mark.slow
def test_a_base_model_may_move_but_not_change(runs, score):
    base = tiny.save_model(runs.folder / "base")
    run = runs.train(*EACH_STEP, f"model.name={base}", "model.lora.rank=2")
    checkpoint = f"run.resume={run.checkpoints[-1]}"
    moved = shutil.move(base, runs.folder / "moved")
    assert score(checkpoint, f"model.name={moved}") == logged(run, 2)
    tiny.save_model(base, seed=1)
    assert "is not the model that" in score(checkpoint, status=2)


def test_what_cannot_be_scored_is_refused_rather_than_replaced(runs, score):
    assert "holds no checkpoint" in score(*runs.toy, f"run.dir={runs.folder}/typo", status=2)
    assert "not auto, never or" in score(f"run.resume={runs.folder}/typo", status=2)
    reward_model = runs.train(tiny.stage_of(runs.toy, "reward_model"))
    assert "cannot score" in score(*runs.toy, f"run.dir={reward_model.path}", status=2)


@pytest.mark.slow
def test_two_ranks_score_the_checkpoint_of_a_sharded_run(runs):
    arguments, path = runs.arguments(*EACH_STEP, "parallel.mode=fsdp2")
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    output, _ = launching.run_ranks(2, ["-m", "rlhf.evaluate", f"run.dir={path}"])
    metrics = next(line for line in output.splitlines() if line.startswith("{"))
    assert json.loads(metrics) == logged(Run(path), 2)


def prompts_in(path):
    return {json.loads(line)["prompt"] for line in path.read_text().splitlines()}


@pytest.mark.slow
def test_rows_that_a_run_trained_on_are_never_scored_as_held_out(runs, score):
    run = runs.train("data.eval_path=null", "eval.every=0", "run.steps=1")
    assert "held none out" in score(f"run.dir={run.path}", status=2)
    as_model = [*runs.toy, "data.eval_path=null", f"model.name={run.path}/final"]
    assert "held none out" in score(*as_model, status=2)
    copy = tiny.write_rows(runs.folder / "copy.jsonl", tiny.toy_rows())
    assert "none is held out" in score(f"run.dir={run.path}", f"data.path={copy}", status=2)


@pytest.mark.slow
def test_data_that_has_changed_no_longer_gives_the_held_out_rows(runs, score):
    path = tiny.write_rows(runs.folder / "rows.jsonl", tiny.toy_rows())
    run = runs.train(f"data.path={path}", "data.eval_path=null", "run.steps=1")
    assert score(f"run.dir={run.path}")["eval/prompts"] == 2
    tiny.write_rows(path, tiny.toy_rows(60))
    for recipe in ([], [*runs.toy, f"data.path={path}", "data.eval_path=null"]):
        assert "has changed since the run" in score(*recipe, f"run.dir={run.path}", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("mixture", [False, True])
def test_a_new_data_path_is_scored_whole_and_named(runs, capsys, mixture):
    path = tiny.write_rows(runs.folder / "rows.jsonl", tiny.toy_rows())
    run = runs.train("run.steps=1", f"data.{'mixture.own' if mixture else 'path'}={path}")
    rows = tiny.toy_rows(60)[20:]
    fresh = tiny.write_rows(runs.folder / "fresh.jsonl", rows)
    output = runs.folder / "out.jsonl"
    assert evaluate.main([f"run.dir={run.path}", f"data.path={fresh}", f"--output={output}"]) == 0
    printed = capsys.readouterr().out
    assert f"Evaluating on {fresh}." in printed
    assert prompts_in(output) == {row["prompt"] for row in rows[4:]}
    assert json.loads(printed.splitlines()[-1])["eval/dropped"] == 4


@pytest.mark.slow
def test_a_reward_models_output_holds_each_pairs_scores(runs, score):
    run = runs.train(tiny.stage_of(runs.toy, "reward_model"), "run.steps=1")
    output = runs.folder / "out.jsonl"
    metrics = score(f"run.dir={run.path}", f"--output={output}")
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    gaps = [row["chosen_score"] - row["rejected_score"] for row in rows]
    assert sum(gaps) / metrics["eval/examples"] == pytest.approx(metrics["eval/gap"])
    assert all("written.jsonl" in row["row"] for row in rows)


def test_the_output_replaces_nothing(runs, score):
    (kept := runs.folder / "kept.jsonl").write_text("mine")
    (link := runs.folder / "link").symlink_to("nowhere")
    for output in (kept, runs.folder, link, kept / "inside.jsonl"):
        assert "rlhf: " in score(*runs.toy, f"--output={output}", status=2)
    assert kept.read_text() == "mine"
    assert link.is_symlink()
