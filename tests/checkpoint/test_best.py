"""The best checkpoint is one that the folder holds, by a score that can still be compared."""

import json
import math
import random
import statistics
from functools import partial

import pytest

import rlhf
from rlhf.checkpoint.best import BestRule, best_checkpoint, best_metric
from rlhf.checkpoint.code_digest import code_digest
from rlhf.checkpoint.formats import saved_steps, verify
from rlhf.checkpoint.manager import RunState
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from tests.helpers import tiny

EACH_STEP = ["checkpoint.every=1", "checkpoint.keep=1", "eval.every=1"]
REWARD = """
def score(completions, offset=0):
    return [{} + offset + len(text) / 1000 for text in completions]
"""


def best_step(run):
    state = json.loads((run.checkpoints[-1] / "state.json").read_text())
    return state["state"]["run"]["best_step"]


def scripted(runs, *scores):
    """Return options under which every response of step N scores `scores[N]`."""
    file = runs.folder / "scripted.py"
    file.write_text(
        "def score(completions, trainer_state):\n"
        f"    return [{list(scores)}[trainer_state.global_step]] * len(completions)\n"
    )
    return [*EACH_STEP, f"reward.function={file}:score"]


def evaluation(scores):
    """Return the metrics of prompts with these scores, of which None is none."""
    found = [score for score in scores if score is not None]
    return {
        "eval/reward": statistics.fmean(found),
        "eval/reward_stderr": statistics.stdev(found) / math.sqrt(len(found)),
        "eval/prompts": len(found),
        "eval/unscored": len(scores) - len(found),
    }


def best_of(*evaluations, changes=None):
    rule = BestRule(with_changes(Config(), {"reward.function": "f.py:f"} | (changes or {})))
    state = RunState(0.0)
    for state.step, metrics in enumerate(evaluations):
        rule.update(state, metrics)
    return state.best_step


@pytest.mark.slow
def test_the_newest_and_the_best_checkpoints_are_kept(runs):
    run = runs.train(*scripted(runs, 0, 1, 3, 2, 3, 1), "run.steps=5", "checkpoint.keep=2")
    assert saved_steps(run.path) == [2, 4, 5]
    assert best_checkpoint(run.path).step == 2


@pytest.mark.slow
def test_a_run_that_only_got_worse_says_that_nothing_beat_the_start(runs):
    run = runs.train(*scripted(runs, 5, 4, 3, 2), "run.steps=3", "eval.patience=2")
    assert run.column("step") == [0, 1, 2]
    assert "Nothing beat the start: eval/reward was best at step 0, with 5." in run.output
    assert "--best" not in run.output
    with pytest.raises(rlhf.UserError, match="Nothing beat the start"):
        best_checkpoint(run.path)


@pytest.mark.slow
@pytest.mark.parametrize("change", [[], ["rollout.max_new_tokens=7"]])
def test_an_extension_sets_the_old_best_aside(runs, change):
    options = scripted(runs, 0, 3, 1, 4, 0)
    runs.train(*options, name="run")
    extended = runs.train(*options, *change, "run.steps=4", name="run")
    (old_best,) = extended.path.glob("set-aside/*/step-*")
    assert verify(old_best).step == 1
    assert str(old_best) in extended.output
    assert saved_steps(extended.path) == [3, 4]


@pytest.mark.parametrize(
    ("changes", "metric"),
    [
        ({"reward.function": "f.py:f"}, "eval/reward"),
        ({"env.name": "CartPole-v1", "model.kind": "choice"}, "eval/reward"),
        ({"teacher.name": "teacher"}, "eval/teacher_kl"),
        ({"stage": "sft"}, "eval/loss"),
        ({"stage": "sft", "model.kind": "choice"}, "eval/loss"),
        ({"stage": "sft", "reward.function": "f.py:f"}, "eval/reward"),
        ({"stage": "sft", "checkpoint.best": "eval/reward"}, "eval/loss"),
        ({"stage": "dpo"}, "eval/accuracy"),
        ({"stage": "reward_model"}, "eval/accuracy"),
        ({"stage": "dpo", "checkpoint.best": "eval/loss"}, "eval/loss"),
        ({"checkpoint.best": None}, None),
    ],
)
def test_each_stage_has_its_own_best_metric(changes, metric):
    assert best_metric(with_changes(Config(), changes)) == metric


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "metric"),
    [("sft", "eval/loss"), ("dpo", "eval/accuracy"), ("reward_model", "eval/accuracy")],
)
def test_patience_ends_a_supervised_stage_by_its_default_metric(runs, stage, metric):
    still = ["optim.lr=1e-30", "eval.every=1", "eval.patience=2", "run.steps=8"]
    run = runs.train(tiny.stage_of(runs.toy, stage), "checkpoint.best=auto", *still)
    assert run.column("step") == [0, 1, 2]
    assert f"Nothing beat the start: {metric}" in run.output


def test_no_best_is_chosen_on_a_shrunken_set():
    shrunken = evaluation([1.0] * 2 + [None] * 38)
    assert best_of(evaluation([0.5] * 40), shrunken) == 0
    assert best_of(shrunken, evaluation([0.5] * 40)) == 1
    assert best_of(shrunken, shrunken) is None
    half_of_each = evaluation([1.0] * 40) | {"eval/unscored_responses": 80}
    assert best_of(half_of_each, changes={"eval.samples": 4}) is None


def test_losing_its_worst_scores_never_makes_an_evaluation_the_best():
    generator = random.Random(0)
    for _ in range(200):
        draw = generator.choice([generator.random, lambda: float(generator.random() < 0.95)])
        shift = generator.choice([0, -5])
        scores = sorted(draw() + shift for _ in range(generator.randint(20, 100)))
        lost = generator.randint(1, len(scores) // 10)
        assert best_of(evaluation(scores), evaluation([None] * lost + scores[lost:])) == 0


def test_a_clear_gain_wins_although_a_score_is_missing():
    start = evaluation([0.0, 1.0] * 100)
    better = evaluation([None] + [0.0] * 39 + [1.0] * 160)
    assert best_of(start, better) == 1
    assert best_of(better, start) == 0


def test_a_logged_measure_does_not_win_by_covering_fewer_prompts():
    whole = {"eval/prompts": 40, "eval/right": 0.5, "eval/right_stderr": 0.08}
    part = {"eval/prompts": 40, "eval/right": 0.9, "eval/right_prompts": 22}
    assert best_of(whole, part, changes={"checkpoint.best": "eval/right"}) == 0


def test_a_lower_calibration_error_is_better():
    errors = [{"eval/calibration_error": error} for error in (0.3, 0.1, 0.2)]
    assert best_of(*errors, changes={"checkpoint.best": "eval/calibration_error"}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "meant"), [("eval/rewrd", "eval/reward"), ("kl/reff", "kl/ref")])
def test_a_misspelt_best_metric_stops_the_run_at_once(runs, name, meant):
    message = runs.refusal(f"checkpoint.best={name}", "run.steps=9", name="run")
    assert f"Did you mean {meant}?" in message
    assert saved_steps(runs.folder / "run") == ([] if name.startswith("eval/") else [1])
    assert runs.train(f"checkpoint.best={meant}", name="run").column("step") == [0, 1, 2]


def test_a_callback_has_until_the_last_step_to_log_the_best_metric():
    changes = {"checkpoint.best": "quality", "run.callbacks": ["f.py:f"]}
    rule = BestRule(with_changes(Config(), changes))
    state = RunState(0.0, step=10)
    rule.check_name(state, {"eval/reward": 1}, was_evaluated=True, is_last=False)
    with pytest.raises(rlhf.UserError, match="quality is no metric"):
        rule.check_name(state, {"eval/reward": 1}, was_evaluated=True, is_last=True)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["another file", "an edit", "a new argument"])
def test_the_best_starts_anew_when_the_reward_changes(runs, change):
    file = runs.folder / "reward.py"
    file.write_text(REWARD.format(100))
    runs.train(*EACH_STEP, f"reward.function={file}:score", name="run")
    options = []
    if change == "a new argument":
        options.append("+reward.kwargs.offset=-100")
    else:
        file = runs.folder / ("other.py" if change == "another file" else "reward.py")
        file.write_text(REWARD.format(0))

    resumed = runs.train(
        *EACH_STEP, f"reward.function={file}:score", *options, "run.steps=3", name="run"
    )

    assert "The best checkpoint is chosen anew, since the reward has changed" in resumed.output
    assert best_step(resumed) in (2, 3)


@pytest.mark.slow
def test_a_reward_model_that_is_replaced_under_its_name_is_another_reward(runs):
    stage = tiny.stage_of(runs.toy, "reward_model")
    model = runs.train(stage, "run.steps=1", name="reward").path / "final"
    options = ["reward.function=null", f"reward.model={model}"]
    runs.train(*options, "run.steps=1", name="run")
    assert "reward has changed" not in runs.train(*options, "run.steps=1", name="run").output
    runs.train(stage, "run.steps=2", name="reward")
    assert "chosen anew, since the reward has changed" in runs.train(*options, name="run").output


@pytest.mark.slow
def test_the_best_stands_when_only_a_comment_or_a_time_limit_changes(runs):
    file = runs.folder / "reward.py"
    file.write_text(REWARD.format(0))
    options = [*EACH_STEP, f"reward.function={file}:score", "optim.lr=1e-12"]
    runs.train(*options, name="run")
    file.write_text("# A comment\n" + REWARD.format(0))
    resumed = runs.train(*options, "reward.timeout_seconds=99", "run.steps=3", name="run")
    assert "reward has changed" not in resumed.output
    assert best_step(resumed) == 0


@pytest.mark.slow
def test_the_best_starts_anew_when_the_evaluation_changes(runs):
    options = scripted(runs, 0, 3, 2, 1)
    runs.train(*options, name="run")
    resumed = runs.train(*options, "eval.limit=2", "run.steps=3", name="run")
    assert "chosen anew" in resumed.output
    assert best_step(resumed) == 2  # The step that it went on from is a candidate.


@pytest.mark.slow
def test_the_best_of_a_branch_is_in_its_own_folder(runs):
    options = scripted(runs, 0, 5, 1, 2, 1)
    trunk = runs.train(*options)
    branch = runs.train(*options, f"run.resume={trunk.checkpoints[-1]}", "run.steps=4")
    assert "chosen anew, since step 1 is not in this folder" in branch.output
    assert best_step(branch) == 3
    assert branch.checkpoints[0].name == "step-000003"


def counter_of(word):
    return lambda completions: [text.count(word) for text in completions]


@pytest.mark.slow
def test_fit_says_when_it_is_given_another_reward_for_the_same_folder(runs, capsys):
    recipe = runs.toy[0].removeprefix("+recipe=")

    def output_of_fit(reward, steps=2):
        rlhf.fit(recipe, {"run.dir": runs.folder / "run", "run.steps": steps}, reward=reward)
        return "".join(capsys.readouterr())

    output_of_fit(counter_of("a"))
    assert "reward has changed" not in output_of_fit(counter_of("a"))
    with pytest.raises(rlhf.UserError, match="reward has changed"):
        output_of_fit(counter_of("b"))
    assert "reward has changed" in output_of_fit(counter_of("b"), steps=3)


class Counter:
    def __init__(self, *words):
        self.words = set(words)

    def __call__(self, text):
        return sum(word in text for word in self.words)


def with_default(word):
    return lambda text, word=word: text.count(word)


@pytest.mark.parametrize(
    "make",
    [
        counter_of,
        with_default,
        Counter,
        lambda word: Counter(word).__call__,
        lambda word: partial(print, sep=word),
        lambda word: counter_of([{"word": word}]),
        lambda word: eval(f"lambda texts: [t.count({word!r}) for t in texts]"),
        lambda word: eval("lambda texts: [t.count(WORD) for t in texts]", {"WORD": word}),
    ],
)
def test_a_digest_tells_callables_apart_by_what_they_compute(make):
    assert code_digest(make("a")) == code_digest(make("a"))
    assert code_digest(make("a")) != code_digest(make("b"))
