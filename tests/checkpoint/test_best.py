"""The best checkpoint is one that the folder holds, by a score that can still be compared."""

import json
from functools import partial

import pytest

import rlhf
from rlhf.checkpoint.code_digest import code_digest

EACH_STEP = ["checkpoint.every=1", "checkpoint.keep=1", "eval.every=1"]
REWARD = """
def score(completions, offset=0):
    return [{} + offset + len(text) / 1000 for text in completions]
"""


def best_step(run):
    state = json.loads((run.checkpoints[-1] / "state.json").read_text())
    return state["state"]["run"]["best_step"]


@pytest.mark.slow
def test_the_newest_and_the_best_checkpoints_are_kept(runs):
    run = runs.train(
        "run.steps=6", "checkpoint.every=1", "eval.every=1", "eval.temperature=1", "optim.lr=3e-2"
    )
    scores = run.column("eval/reward")[1:]
    best = 1 + scores.index(max(scores))
    assert best < 5
    assert [int(path.name[5:]) for path in run.checkpoints] == [best, 5, 6]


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
    assert best_step(resumed) == 3


@pytest.mark.slow
def test_the_best_stands_when_only_a_comment_or_a_time_limit_changes(runs):
    file = runs.folder / "reward.py"
    file.write_text(REWARD.format(0))
    options = [*EACH_STEP, f"reward.function={file}:score", "optim.lr=1e-12"]
    runs.train(*options, name="run")
    file.write_text("# A comment\n" + REWARD.format(0))
    resumed = runs.train(*options, "reward.timeout_seconds=99", "run.steps=3", name="run")
    assert "reward has changed" not in resumed.output
    assert best_step(resumed) == 1


@pytest.mark.slow
def test_the_best_starts_anew_when_the_evaluation_changes(runs):
    runs.train(*EACH_STEP, name="run")
    resumed = runs.train(*EACH_STEP, "eval.limit=2", "run.steps=3", name="run")
    assert "chosen anew" in resumed.output
    assert best_step(resumed) == 3


@pytest.mark.slow
def test_the_best_of_a_branch_is_in_its_own_folder(runs):
    options = [*EACH_STEP, "optim.lr=1e-12"]  # No step beats the first.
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

    def output_of_fit(reward):
        rlhf.fit(recipe, {"run.dir": runs.folder / "run"}, reward=reward)
        return "".join(capsys.readouterr())

    output_of_fit(counter_of("a"))
    assert "reward has changed" not in output_of_fit(counter_of("a"))
    assert "reward has changed" in output_of_fit(counter_of("b"))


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
