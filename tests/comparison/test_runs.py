"""Verdicts and held-out judges in real runs, and comparisons that have to evaluate."""

import json
import shutil

import pytest

from rlhf import evaluate, export, train
from rlhf.checkpoint.logs import read_log
from tests.helpers import reward_server, tiny
from tests.helpers.running import ROOT, Run

pytestmark = pytest.mark.slow

CALLED_WITH = []
# The run learns to say "a" more often, which these two judges like and dislike.
LEARNING = [
    f"reward.function={__name__}:share_of_a",
    f"eval.rewards.others.function={__name__}:logged_share",
    "eval.rewards.others.weight=-1",
    "eval.temperature=1",
    "eval.every=3",
    "run.steps=6",
    "optim.lr=1e-2",
    "algorithm=rloo",
    "rollout.samples=4",
    "checkpoint.every=2",
    "checkpoint.keep=3",
]


def share_of_a(completions):
    return [text.split().count("a") / 10 for text in completions]


def logged_share(prompts, completions, log_extra):
    CALLED_WITH.extend(prompts)
    log_extra("accuracy", [1] * len(completions))
    return share_of_a(completions)


@pytest.fixture(scope="module")
def learnt(toy, tmp_path_factory):
    """A run that learns, with the prompts that its judge was given and an export."""

    folder = tmp_path_factory.mktemp("learnt")
    rows = tiny.write_rows(folder / "eval.jsonl", tiny.toy_rows(64)[24:])
    CALLED_WITH.clear()
    assert train.main([*toy, *LEARNING, f"data.eval_path={rows}", f"run.dir={folder}/run"]) == 0
    run = Run(folder / "run")
    run.judged = set(CALLED_WITH)
    assert export.main([str(run.path), str(folder / "export")]) == 0
    return run


def test_a_judge_is_called_only_in_evaluation_and_changes_no_reward(learnt):
    evaluated = [row for row in learnt.samples if row["split"] == "eval"]
    assert learnt.judged == {row["prompt"] for row in evaluated}
    for row in learnt.samples:
        assert [row["reward"]] == share_of_a([row["response"]])
        expected = {"others": -row["reward"], "others/accuracy": 1} if row in evaluated else {}
        assert row["extras"] == expected
    assert learnt.column("eval/others") == [-mean for mean in learnt.column("eval/reward")]


def test_a_run_is_told_once_that_it_is_over_optimised(learnt, command):
    findings = read_log(learnt.path / "diagnoses.jsonl")
    (finding,) = (row for row in findings if row["name"] == "over_optimised")
    assert "parted from the held-out eval/others at step 0" in finding["message"]
    assert finding["message"] in command(learnt.path, "--json")["notes"]


def test_the_report_and_the_model_card_carry_the_verdict(learnt):
    for file in (learnt.path / "report.html", learnt.path.parent / "export/README.md"):
        assert "Verdict: better on eval/reward" in file.read_text()
        assert "Also: worse on eval/others (held out)" in file.read_text()
    assert str(learnt.path.parent) not in file.read_text()


def test_an_export_is_evaluated_and_equals_the_run_that_it_came_from(learnt, command):
    exported = learnt.path.parent / "export"
    assert command(learnt.path, exported).count("Scoring") == 1
    stored = command(learnt.path, "--json")
    anew = command(exported, f"+recipe={learnt.path}/config.yaml", "--json")
    assert anew["measures"] == stored["measures"]


def test_a_checkpoint_between_evaluations_is_evaluated(learnt, command):
    found = command(learnt.path / "checkpoints/step-000004", learnt.path, "--json")
    assert [side["models"][0]["step"] for side in found["sides"]] == [4, 6]
    assert found["after"] == pytest.approx(learnt.column("eval/reward")[-1])
    assert found["before"] > learnt.column("eval/reward")[0]


def test_a_best_step_is_evaluated_only_on_prompts_that_did_not_choose_it(learnt, command, tmp_path):
    assert "these very prompts" in command(learnt.path, "--best", "eval.limit=9", status=2)
    more = tiny.write_rows(tmp_path / "more.jsonl", tiny.toy_rows(71)[24:])
    assert command(learnt.path, "--best", f"data.eval_path={more}", "--json")["prompts"] == 7


def test_a_reward_that_was_edited_between_two_runs_scores_both_anew(runs, command, tmp_path):
    folders = []
    for score in (1, 22):
        file = tmp_path / "edited.py"
        file.write_text(f"def score(completions):\n    return [{score}] * len(completions)\n")
        folders.append(runs.train(f"reward.function={file}:score", "run.steps=1").path)
    assert "scored by other code" in command(*folders)
    assert command(*folders, "--json")["difference"] == 0


def test_a_run_whose_evaluation_changed_midway_gets_no_false_verdict(runs, command):
    first = runs.train("run.steps=1", name="run")
    assert "Verdict: unclear on eval/reward" in first.output.partition("The model is in")[2]
    resumed = runs.train("eval.max_new_tokens=2", name="run")
    assert "No verdict: The evaluations of" in resumed.output
    assert command(resumed.path, "--json")["measures"]["eval/length"]["before"] <= 2


def test_nor_does_a_run_of_an_earlier_release_that_goes_on_with_another_reward(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/release-0.2.0", tmp_path / "old"))
    recipe = "+recipe=stored/default_ppo/config.yaml"
    assert train.main([recipe, "run.steps=3", "reward.function=builtin:length"]) == 0
    assert "No verdict: The evaluations of" in "".join(capsys.readouterr())


def test_a_supervised_run_has_a_verdict_on_its_loss_and_can_have_judges(runs, command, toy):
    sft = toy[0].replace("toy.yaml", "sft.yaml")
    run = runs.train(sft)
    found = command(run.path, "--json")
    assert found["measure"] == "eval/loss"
    assert [found["before"], found["after"]] == pytest.approx(run.column("eval/loss"))
    judged = runs.train(
        sft, "eval.rewards.short.function=builtin:length", "rollout.max_new_tokens=4"
    )
    assert "on eval/short (held out)" in judged.output
    assert "no reward" not in judged.output


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_supervised_run_of_an_earlier_release_is_evaluated(
    release, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/fixtures/release-{release}", tmp_path / "old"))
    found = command("stored/sft", "--json")
    logged = Run(tmp_path / "old/stored/sft").column("eval/loss")
    assert [found["before"], found["after"]] == pytest.approx([logged[0], logged[-1]])


def test_a_pairwise_judge_gives_a_win_rate_against_step_0(runs, command, tmp_path):
    def answer(body):
        shown = json.loads(body["messages"][0]["content"].split("\n\n")[1])
        winner = "A" if shown["response_a"] > shown["response_b"] else "B"
        return 200, json.dumps({"choices": [{"message": {"content": f"Winner: {winner}"}}]})

    with reward_server.serving() as server:
        server.answer = answer
        keys = (f"url={server.url}", "judge=j", "pairwise=true")
        run = runs.train("optim.lr=1e-1", *(f"eval.rewards.wins.{key}" for key in keys))
        asked = len(server.requests)
        found = command(run.path, "--measure=wins", "--json")
        assert len(server.requests) == asked > 0
        assert evaluate.main([f"run.dir={run.path}", f"--output={tmp_path}/rows.jsonl"]) == 0
    before, after = (
        [row["response"] for row in run.samples if (row["step"], row["split"]) == (step, "eval")]
        for step in (0, 2)
    )
    wins = [(new > old) + (new == old) / 2 for old, new in zip(before, after, strict=True)]
    assert run.column("eval/wins") == [0.5, pytest.approx(sum(wins) / 5)]
    assert found["after"] == pytest.approx(sum(wins) / 5)
    assert [row["extras"]["wins"] for row in read_log(tmp_path / "rows.jsonl")] == wins


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["same.function=tests.helpers.tiny:varied"], "the reward that the run trains on"),
        (["length.function=builtin:length"], "eval/length has another meaning"),
        (["j.function=builtin:length", "j.pairwise=true"], "pairwise needs eval.rewards.j.judge"),
        (["j.function=builtin:length", "j.weight=0"], "eval.rewards.j.weight multiplies"),
        (["j.functoin=builtin:length"], "Did you mean function"),
        (["j.function=missing.py:score"], "eval.rewards.j.function"),
        (["j.model=/no/such/model"], "eval.rewards.j.model"),
    ],
)
def test_a_judge_that_cannot_judge_is_refused_before_the_run_begins(runs, keys, message):
    assert message in runs.refusal(*(f"eval.rewards.{key}" for key in keys), name="run")
    assert not (runs.folder / "run").exists()
