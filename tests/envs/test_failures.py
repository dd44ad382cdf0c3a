"""Whatever an environment does, the run follows `env.on_failure`, and closes it."""

import itertools
import math
import sys
import threading
import time

import gymnasium
import numpy as np
import pytest
import torch

from rlhf.envs import Feedback

HERE = "tests.envs.test_failures"
TALK = [
    "env.max_turn_tokens=2",
    "rollout.max_new_tokens=20",
    "reward.function=null",
    "eval.every=0",
]
FAULTS = {
    "raises": lambda: int("x"),
    "exits": sys.exit,
    "hangs": lambda: time.sleep(5),
}


class Ledger:
    """What the environments of one test have done."""

    def __init__(self):
        self.numbers = itertools.count()
        self.made = []
        self.closed = []
        self.running = set()
        self.most_running = 0


@pytest.fixture(autouse=True)
def ledger():
    Flaky.ledger = FlakyGame.ledger = Ledger()
    return Flaky.ledger


class Flaky:
    """Pays 1 in each of two turns. Every `period`-th one fails in the method `where`."""

    def __init__(self, where="nowhere", how="raises", period=5):
        self.number = next(self.ledger.numbers)
        self.ledger.made.append(self.number)
        self.fails_in = where if self.number % period == 0 else None
        self.how = how
        self.turn = 0

    def visit(self, place):
        self.ledger.running.add(self.number)
        self.ledger.most_running = max(self.ledger.most_running, len(self.ledger.running))
        time.sleep(0.002)
        self.ledger.running.remove(self.number)
        if place == self.fails_in:
            FAULTS[self.how]()

    def reset(self, row, seed):
        self.visit("reset")

    def step(self, reply):
        self.turn += 1
        self.visit(f"turn{self.turn}")
        return Feedback("a", 1.0, self.turn == 2)

    async def close(self):
        self.ledger.closed.append(self.number)
        if self.fails_in == "close":
            FAULTS[self.how]()


def flaky(**kwargs):
    settings = [f"env.kwargs.{name}={value}" for name, value in kwargs.items()]
    return [*TALK, f"env.name={HERE}:Flaky", *settings]


@pytest.mark.parametrize(
    ("where", "how", "cause"),
    [
        ("reset", "raises", "in reset, raised ValueError"),
        ("turn2", "raises", "in turn 2, raised ValueError"),
        ("turn1", "exits", "in turn 1, tried to exit"),
        ("turn1", "hangs", "in turn 1, gave no answer within env.timeout_seconds"),
    ],
)
@pytest.mark.parametrize("policy", ["stop", "skip"])
@pytest.mark.slow
def test_a_failure_follows_the_policy_and_all_are_closed(runs, ledger, where, how, cause, policy):
    options = [*flaky(where=where, how=how), "run.steps=1", "env.timeout_seconds=0.4"]
    run = runs.train(*options, f"env.on_failure={policy}", status=2 if policy == "stop" else 0)
    assert cause in run.output
    assert sorted(ledger.closed) == sorted(ledger.made)
    if policy == "skip":
        rewards = [sample["reward"] for sample in run.samples]
        assert (rewards.count(None), rewards.count(2)) == (1, 4)
        assert run.column("reward/failures") == [1]


def test_a_failed_episode_is_not_scored_by_the_runs_reward(runs):
    options = ["env.on_failure=skip", "reward.function=builtin:length", "run.steps=1"]
    assert runs.train(*flaky(where="turn2"), *options).column("reward/unscored") == [1]


def test_a_run_in_which_every_episode_fails_stops_with_the_cause(runs):
    output = runs.refusal(*flaky(where="turn1", period=1), "env.on_failure=skip")
    assert "ValueError" in output.rpartition("rlhf: ")[2]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["env.max_turns=1", "rollout.max_new_tokens=2", "run.dry=true"])
def test_an_environment_is_closed_however_its_episode_ends(runs, ledger, option):
    runs.train(*flaky(), "run.steps=1", option)
    assert sorted(ledger.closed) == sorted(ledger.made) != []


def test_a_failure_to_close_is_a_warning(runs):
    run = runs.train(*flaky(where="close"), "run.steps=1")
    assert "in close, raised ValueError" in run.output
    assert run.column("reward/mean") == [2]


@pytest.mark.slow
def test_concurrency_is_bounded_and_changes_no_sample(runs, ledger):
    options = [*flaky(), "run.steps=1", "rollout.samples=4"]
    bounded = runs.train(*options, "env.concurrency=2")
    assert ledger.most_running == 2
    assert bounded.samples == runs.train(*options).samples


class Pays:
    """Pays 1 if its seed is even, in the type that `kind` names."""

    def __init__(self, kind):
        self.kind = kind

    def reset(self, row, seed):
        self.wins = seed % 2 == 0

    def step(self, reply):
        forms = {
            "float": Feedback(reward=float(self.wins), metrics={"won": self.wins}),
            "numpy": Feedback(reward=np.bool_(self.wins), metrics={"won": np.array([self.wins])}),
            "tensor": Feedback(reward=torch.tensor([float(self.wins)]), metrics=None),
            "infinite": Feedback(reward=self.wins, metrics={"gap": math.inf * (self.wins - 0.5)}),
        }
        forms[self.kind].done = True
        return forms[self.kind]


def abstains(completions):
    return [None] * len(completions)


@pytest.mark.slow
def test_zeros_count_in_any_numeric_type_though_the_reward_function_abstains(runs):
    options = [*TALK, f"env.name={HERE}:Pays", "run.steps=1", "rollout.prompts=12"]
    plain = runs.train(*options, "env.kwargs.kind=float").metrics[0]
    assert 0 < plain["reward/mean"] == plain["reward/won"] < 1
    for kind in ("float", "numpy", "tensor", "infinite"):
        run = runs.train(*options, f"env.kwargs.kind={kind}", f"reward.function={HERE}:abstains")
        assert run.column("reward/mean") == [plain["reward/mean"]]


class FlakyGame(gymnasium.Env):
    """Episodes of three steps that pay 1 each. Every `period`-th step of one object fails."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, how, period):
        self.number = next(self.ledger.numbers)
        self.ledger.made.append(self.number)
        self.how = how
        self.period = period
        self.total_steps = 0

    def reset(self, seed=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        assert threading.current_thread() is threading.main_thread()
        torch.set_grad_enabled(False)
        self.steps += 1
        self.total_steps += 1
        if self.total_steps % self.period == 0:
            FAULTS[self.how]()
        return 0, 1.0, self.steps == 3, False, {}

    def close(self):
        self.ledger.closed.append(self.number)


def game(how, period, policy):
    options = [f"env.name={HERE}:FlakyGame", f"env.kwargs.how={how}", f"env.kwargs.period={period}"]
    options += [f"env.on_failure={policy}", "env.timeout_seconds=0.2", "eval.every=0"]
    return ["+recipe=cartpole_ppo", *options, "env.count=2", "env.steps=16", "run.steps=1"]


@pytest.mark.parametrize("how", FAULTS)
@pytest.mark.slow
def test_a_gymnasium_environment_follows_the_policy_and_is_closed(runs, ledger, how):
    runs.toy = ["hardware=cpu", "update.minibatches=1", "update.epochs=1"]
    assert "episode 3, step 2: it " in runs.refusal(*game(how, 11, "stop"))
    metrics = runs.train(*game(how, 11, "skip")).metrics[0]
    assert (metrics["reward/failures"], metrics["reward/mean"]) == (2, 3)
    assert sorted(ledger.closed) == ledger.made


def test_a_gymnasium_environment_that_always_fails_stops_the_run(runs):
    runs.toy = ["hardware=cpu", "update.minibatches=1"]
    assert "failed 10 times" in runs.refusal(*game("raises", 1, "skip"))
