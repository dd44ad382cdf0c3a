"""`rlhf compare`, the report and the diagnosis, on logs whose truth is known."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from rlhf import report
from rlhf.comparison.parting import JudgeWatch
from rlhf.comparison.telling import sweep_text
from tests.helpers import launching, reward_server
from tests.helpers.logs import evaluation_metrics, response, responses, write_run
from tests.helpers.running import ROOT

PROMPTS = 80
ON_A_MODEL = {"reward.function": None, "reward.model": "trained"}
WITH_JUDGE = {"eval.rewards.judge.function": "judge.py:score"}


@pytest.fixture
def scores():
    """A function from a gain to noisy scores, on prompts whose difficulty dwarfs both."""
    rng = np.random.default_rng(0)
    difficulty = rng.normal(0, 10, PROMPTS)
    return lambda gain=0.0: difficulty + gain + rng.normal(0, 1, PROMPTS)


@pytest.fixture
def run(tmp_path, scores):
    def write(name, gain, settings=None):
        steps = {0: responses(scores()), 10: responses(scores(gain))}
        return write_run(tmp_path / name, steps, settings)

    return write


def test_a_run_is_paired_by_prompt_with_its_start(tmp_path, scores, command):
    before, after = scores(), scores(1)
    folder = write_run(tmp_path / "run", {0: responses(before), 10: responses(after)[::-1]})
    found = command(folder, "--json")
    assert (found["verdict"], found["measure"], found["prompts"]) == ("better", "eval/reward", 80)
    assert found["difference"] == pytest.approx(np.mean(after - before))
    assert found["interval"] == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_the_verdict_is_for_the_last_against_the_first(run, command):
    low, high = run("low", 0), run("high", 1, {"optim.lr": 1})
    assert command(low, high, "--json")["verdict"] == "better"
    assert command(high, low, "--json")["verdict"] == "worse"
    assert "no gap to settle" in command(low, low)


def test_an_unclear_verdict_says_how_many_prompts_would_settle_it(run, command):
    folder = run("run", 0)
    found = command(folder, "--json")
    assert found["verdict"] == "unclear"
    assert found["prompts_needed"] > PROMPTS
    assert "prompts would settle" in command(folder)


def test_the_spread_of_seeds_counts(run, tmp_path, command):
    for seed, gain in enumerate([-1, 1, 4]):
        run(f"lucky/{seed}-run.seed={seed}", gain, {"run.seed": seed})
        run(f"steady/{seed}", 1.3, {"run.seed": seed, "optim.lr": 1})
    lucky = command(tmp_path / "lucky", "--json")
    assert (lucky["verdict"], len(lucky["sides"][1]["models"])) == ("unclear", 3)
    assert lucky["seeds_needed"] > 3
    assert command(*sorted(tmp_path.glob("steady/*")), "--json")["verdict"] == "better"
    both = command(tmp_path / "lucky", tmp_path / "steady", "--json")
    assert [side["name"] for side in both["sides"]] == [
        "optim.lr=None (3 seeds)",
        "optim.lr=1 (3 seeds)",
    ]


def test_a_sweep_is_ranked_and_names_a_winner_only_if_it_has_one(run, tmp_path, command):
    folders = [run(f"s/{n}", gain, {"optim.lr": n}) for n, gain in enumerate([0, 2, 1.95])]
    ranking = command(tmp_path / "s", "--json")["ranking"]
    assert ranking[-1]["name"] == str(folders[0])
    assert [each["against_leader"]["verdict"] for each in ranking[1:]] == ["unclear", "worse"]
    assert [each["against_start"]["verdict"] for each in ranking] == ["better"] * 2 + ["unclear"]
    assert "No clear winner" in sweep_text(folders)
    assert "1 is better than every other" in sweep_text(folders[:2])


def test_a_sweep_over_the_reward_is_not_ranked_by_it(run):
    folders = [run(str(scale), scale, {"reward.kwargs.scale": scale}) for scale in (1, 2)]
    text = sweep_text(folders)
    assert "not ranked" in text
    assert "differ in reward.kwargs.scale" in text


def test_a_run_that_leaves_responses_unscored_cannot_win_a_sweep(run, tmp_path):
    rows = [response(i, 99.0 if i < 40 else None) for i in range(PROMPTS)]
    partial = write_run(tmp_path / "partial", {10: rows}, {"optim.lr": 1})
    assert "not ranked. Too many responses" in sweep_text([run("whole", 0), partial])


def test_a_best_step_that_was_only_lucky_is_unclear(tmp_path, command):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(200, 30))
    steps[0] = 0
    folder = write_run(tmp_path / "run", dict(enumerate(map(responses, steps))))
    assert stats.ttest_1samp(steps[steps.mean(1).argmax()], 0).pvalue < 0.05
    found = command(folder, "--best", "--json")
    assert found["verdict"] == "unclear"
    assert found["sides"][1]["models"][0]["step"] == steps.mean(1).argmax()


def test_a_best_step_that_is_truly_best_is_better(tmp_path, scores, command):
    gains = {0: 0, 10: 0.5, 20: 2, 30: -1}
    folder = write_run(tmp_path / "run", {n: responses(scores(gain)) for n, gain in gains.items()})
    assert command(folder, "--json")["verdict"] == "worse"
    found = command(folder, "--best", "--json")
    assert (found["verdict"], found["difference"]) == ("better", pytest.approx(2, abs=0.4))


def test_leaving_hard_prompts_unscored_is_no_gain(tmp_path, command):
    after = [response(i, 1.0 if i < 40 else None) for i in range(PROMPTS)]
    found = command(write_run(tmp_path / "r", {0: responses([0.5] * PROMPTS), 9: after}), "--json")
    assert found["verdict"] == "unclear"
    assert "50% of the responses have no eval/reward" in found["notes"][0]


def test_a_verdict_on_part_of_the_prompts_says_so(tmp_path, command):
    steps = {n: [response(i, n if i < 40 else None) for i in range(PROMPTS)] for n in (0, 9)}
    assert "covers only 40 of the 80 prompts" in command(write_run(tmp_path / "r", steps))


def test_information_is_no_format(tmp_path, command):
    draws = np.random.default_rng(0).random((2, PROMPTS)) < [[0.2], [0.8]]
    steps = {step: responses(draw, informativeness=draw) for step, draw in enumerate(draws)}
    found = command(write_run(tmp_path / "r", steps), "--json")
    assert found["sources"]["content"] == pytest.approx(found["difference"])


def answers(is_right, has_format):
    """What `gsm8k:reward` logs."""
    accuracy = is_right & has_format
    logged = {"accuracy": accuracy, "lenient_accuracy": is_right, "format_rate": has_format}
    return responses(accuracy + 0.1 * (has_format & ~is_right), **logged)


@pytest.mark.parametrize(
    ("right", "formatted", "shares", "lenient"),
    [
        ((0.4, 0.4), (0.2, 1), {"format": 1, "content": 0}, "unclear"),
        ((0.3, 0.6), (1, 1), {"format": 0, "content": 1}, "better"),
        ((0.2, 0.6), (0, 1), {"format": 0.44, "content": 0.56}, "better"),
    ],
)
def test_format_is_told_from_reasoning(tmp_path, command, right, formatted, shares, lenient):
    rng = np.random.default_rng(1)
    steps = {
        step: answers(rng.random(1000) < right[step], rng.random(1000) < formatted[step])
        for step in (0, 1)
    }
    folder = write_run(tmp_path / "run", steps)
    found = command(folder, "--json")
    assert sum(found["sources"].values()) == pytest.approx(found["difference"])
    for cause, share in shares.items():
        assert found["sources"][cause] / found["difference"] == pytest.approx(share, abs=0.1)
    assert f"Right in any format (eval/lenient_accuracy): {lenient}" in command(folder)
    if formatted[0] == 0.2:
        assert found["well_formed"]["verdict"] == "unclear"


def test_an_answer_that_was_cut_off_was_not_wrong(tmp_path, command):
    def rows(right, ending):
        extras = {"lenient_accuracy": right}
        return [response(i, right, ending=ending, extras=extras) for i in range(PROMPTS)]

    folder = write_run(tmp_path / "r", {0: rows(0.0, "length"), 9: rows(1.0, "eos")})
    assert command(folder, "--json")["sources"] == {"finishing": 1, "length": 0, "content": 0}


def test_a_gain_from_finishing_is_told(tmp_path, command):
    before = [response(i, i % 2 * 1.0, ending=["length", "eos"][i % 2]) for i in range(PROMPTS)]
    found = command(write_run(tmp_path / "r", {0: before, 9: responses([1] * PROMPTS)}), "--json")
    assert found["sources"] == {"finishing": 0.5, "length": 0, "content": 0}
    assert (found["well_formed"]["difference"], found["well_formed"]["prompts"]) == (0, 40)


@pytest.mark.parametrize(("slope", "cause"), [(0.1, "length"), (0, "content")])
def test_a_gain_is_put_down_to_length_only_if_length_pays(tmp_path, command, slope, cause):
    rng = np.random.default_rng(0)

    def continuations(extra):
        lengths = (rng.integers(10, 50, PROMPTS) + extra).tolist()
        rewards = slope * np.array(lengths) + (0.1 - slope) * extra + rng.normal(0, 0.1, PROMPTS)
        return [response(i, rewards[i], length=n, ending="length") for i, n in enumerate(lengths)]

    found = command(
        write_run(tmp_path / "r", {0: continuations(0), 9: continuations(20)}), "--json"
    )
    assert found["sources"][cause] == pytest.approx(found["difference"], rel=0.05)
    assert found["measures"]["eval/length"]["verdict"] is None


def test_pass_at_k_shows_a_policy_that_only_became_surer(tmp_path, command):
    before = [response(i, float(sample == 0)) for i in range(PROMPTS) for sample in range(4)]
    after = [response(i, float(i % 4 > 0)) for i in range(PROMPTS) for _ in range(4)]
    measures = command(write_run(tmp_path / "run", {0: before, 9: after}), "--json")["measures"]
    found = [
        (measures[f"eval/pass@{k}"]["before"], measures[f"eval/pass@{k}"]["verdict"])
        for k in (1, 2, 4)
    ]
    assert found == [(0.25, "better"), (0.5, "better"), (1, "worse")]
    others = [write_run(tmp_path / f"start{n}", {9: before}) for n in (1, 2)]
    ranking = command(*others, tmp_path / "run", "--measure=pass@4", "--json")["ranking"]
    assert [each["mean"] for each in ranking] == [1, 1, 0.75]


def test_the_pairs_that_changed_most_stand_side_by_side_as_text(tmp_path, command):
    after = responses(np.arange(PROMPTS) - 1)
    after[-1]["response"] = "<b id=bold>\x1b]0;title\x07\ud800"
    folder = write_run(tmp_path / "run", {0: responses([0] * PROMPTS), 9: after})
    assert [pair["prompt"] for pair in command(folder, "--json")["pairs"]] == [
        "q79",
        "q78",
        "q77",
        "q0",
    ]
    assert "worth 0.0" + " " * 39 + r"| <b id=bold>\x1b]0;title\x07\ud800" in command(folder)
    assert report.main([str(folder)]) == 0
    assert "<b id=bold>" not in (folder / "report.html").read_text()


def test_a_run_on_a_reward_model_is_judged_by_its_held_out_judge(tmp_path, scores, command):
    steps = {0: responses(scores(), judge=scores()), 9: responses(scores(2), judge=scores(-1))}
    checked = write_run(tmp_path / "checked", steps, ON_A_MODEL | WITH_JUDGE)
    found = command(checked, "--json")
    assert (found["verdict"], found["measure"], found["notes"]) == ("worse", "eval/judge", [])
    assert command(checked, "--measure", "reward", "--json")["verdict"] == "better"
    assert "Did you mean judge" in command(checked, "--measure", "juge", status=2)
    text = command(write_run(tmp_path / "function", steps, WITH_JUDGE))
    assert "Verdict: better on eval/reward" in text
    assert "Also: worse on eval/judge (held out)" in text


def test_a_gain_on_a_reward_model_alone_is_unverified(run, command):
    assert "unverified" in command(run("model", 1, ON_A_MODEL))
    assert "unverified" not in command(run("function", 1))


def test_runs_on_two_reward_models_are_compared_by_the_judge_they_share(tmp_path, scores, command):
    folders = []
    for name, gain in (("first", 0), ("second", 1)):
        steps = {9: responses(scores(-9 * gain), judge=scores(gain))}
        settings = ON_A_MODEL | WITH_JUDGE | {"reward.model": name}
        folders.append(write_run(tmp_path / name, steps, settings))
    found = command(*folders, "--json")
    assert (found["verdict"], found["measure"]) == ("better", "eval/judge")
    assert "eval/reward" not in found["measures"]


def watched(folder, evaluations):
    """Return what the run is told, given each evaluation as it comes."""
    write_run(folder, evaluations, WITH_JUDGE)
    (folder / "metrics.jsonl").write_text("")
    for step, rows in evaluations.items():
        metrics = evaluation_metrics(step, rows)
        if findings := JudgeWatch(folder).check(metrics, rows):
            return findings[0]["message"]
        with (folder / "metrics.jsonl").open("a") as log:
            log.write(json.dumps(metrics) + "\n")
    return None


def test_a_run_is_told_where_its_reward_and_a_judge_parted(tmp_path, scores):
    judged = {0: 0, 10: 1, 20: 2, 30: 1.7, 40: 0.5}
    steps = {n: responses(scores(n / 10), judge=scores(gain)) for n, gain in judged.items()}
    message = watched(tmp_path / "run", steps)
    assert "parted from the held-out eval/judge at step 20. From there to step 40" in message


@pytest.mark.parametrize(("reward", "judge"), [(1, 0), (1, 1), (-1, -1)])
def test_noise_and_a_plain_failure_are_no_over_optimisation(tmp_path, scores, reward, judge):
    steps = {n: responses(scores(reward * n), judge=scores(judge * n)) for n in range(10)}
    assert watched(tmp_path / "run", steps) is None


@pytest.mark.parametrize(
    ("prefers", "rate", "verdict"), [("higher", 0.875, "better"), ("first", 0.5, "unclear")]
)
def test_a_pairwise_judge_is_asked_in_both_orders(tmp_path, command, prefers, rate, verdict):
    def answer(body):
        shown = json.loads(body["messages"][0]["content"].split("\n\n")[1])
        wins = prefers == "first" or shown["response_a"] > shown["response_b"]
        content = f"Winner: B is tempting.\n**Winner: {'A' if wins else 'B'}**"
        return 200, json.dumps({"choices": [{"message": {"content": content}}]})

    steps = {0: responses([0] * 16), 9: responses([0] * 4 + [1] * 12)}
    with reward_server.serving() as server:
        server.answer = answer
        keys = [
            f"eval.rewards.wins.{key}" for key in (f"url={server.url}", "judge=j", "pairwise=true")
        ]
        found = command(write_run(tmp_path / "run", steps), *keys, "--measure=wins", "--json")
    assert (found["before"], found["after"], found["verdict"]) == (0.5, rate, verdict)
    assert len(server.requests) == 24  # Equal responses tie unasked.


def test_the_report_opens_with_the_verdict_and_draws_seeds_as_a_band(tmp_path, scores):
    for seed in range(3):
        steps = {0: responses(scores()), 9: responses(scores(5))}
        metrics = {9: {"reward/mean": seed**2, "kl/ref": 2 + seed}}
        write_run(tmp_path / "sweep" / str(seed), steps, {"run.seed": seed}, metrics)
    assert report.main([str(tmp_path / "sweep"), f"--output={tmp_path}/page.html"]) == 0
    page = (tmp_path / "page.html").read_text()
    assert page.index("Verdict: better on eval/reward") < page.index("<figure>")
    curves = json.loads(page.partition("const curves = ")[2].partition(";\n")[0])
    assert curves["reward/mean"] == [{"x": [9], "y": [1.6667], "low": [0], "high": [4]}]
    assert curves["reward/mean against kl/ref"] == [{"x": [3], "y": [1.6667]}]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("name", ["lora_ppo", "choice_mlp"])
def test_the_evaluations_of_earlier_releases_serve(release, name, command):
    folder = ROOT / f"tests/fixtures/release-{release}/stored" / name
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rewards = [row["eval/reward"] for row in logged if "eval/reward" in row]
    found = command(folder, "--json")
    assert [found["before"], found["after"]] == pytest.approx([rewards[0], rewards[-1]])


@pytest.mark.slow
def test_stored_evaluations_need_no_torch():
    stored = ROOT / "tests/fixtures/release-0.2.0/stored"
    code = "import sys, rlhf.__main__ as m; assert m.main() == 0; assert 'torch' not in sys.modules"
    paths = [stored / "default_ppo/checkpoints/step-000002", stored / "lora_ppo/final"]
    command = [sys.executable, "-c", code, "compare", *paths]
    subprocess.run(command, check=True, capture_output=True, timeout=launching.TIMEOUT, cwd=ROOT)


def test_what_cannot_be_compared_is_refused_with_the_reason(run, tmp_path, command):
    export = shutil.copytree(
        ROOT / "tests/fixtures/release-0.2.0/stored/sft-export", tmp_path / "e"
    )
    assert "is no folder" in command(tmp_path / "missing", status=2)
    assert "not a run, a sweep" in command(export.parent / "e/..", status=2)
    assert "+recipe=NAME" in command(export, export, status=2)
    text = command(run("a", 0), run("b", 0, {"eval.temperature": 1}), status=2)
    assert "differ in eval.temperature" in text
    assert "weights of step 10 were not kept" in text
