"""`env.max_open` keeps within the sessions that a server has, and changes no result."""

import threading
import time
from types import SimpleNamespace

import pytest

from rlhf.config.schema import EnvConfig
from rlhf.envs import Feedback
from rlhf.errors import UserError
from rlhf.run.environments import _share_of_rank
from tests.helpers import launching
from tests.helpers.running import Run

HERE = "tests.envs.test_max_open"
STEP = ["run.steps=1", "rollout.prompts=8", "rollout.samples=2", "reward.function=null"]
TALK = [*STEP, f"env.name={HERE}:Session", "env.max_turn_tokens=2", "rollout.max_new_tokens=16"]


class Server:
    def __init__(self):
        self.lock = threading.Lock()
        self.opened = self.live = self.most = 0

    def __enter__(self):
        with self.lock:
            self.opened += 1
            self.live += 1
            self.most = max(self.most, self.live)

    def __exit__(self, *_):
        time.sleep(0.005)  # A session is taken until its close has returned.
        with self.lock:
            self.live -= 1


@pytest.fixture(autouse=True)
def server():
    Session.server = Server()
    return Session.server


class Session:
    """Takes a session when it is made. Like OpenEnv, it has no reward until its last turn."""

    server = Server()

    def __init__(self, fails=False, capacity=100):
        self.server.__enter__()
        assert self.server.live <= capacity
        self.fails = fails

    def reset(self, row, seed):
        self.turns = 1 + seed % 3
        if self.fails and self.turns == 1:
            raise ConnectionError
        # Some that open late have far longer prompts than the first.
        return "a " * (45 if seed % 5 == 0 else 1)

    def step(self, reply):
        self.turns -= 1
        return Feedback("b", None if self.turns else 1 + len(reply), done=not self.turns)

    def close(self):
        self.server.__exit__()


def agent(base_url, api_key):
    import requests

    with Session.server:
        body = {"model": "policy", "messages": [{"role": "user", "content": "a"}]}
        headers = {"Authorization": f"Bearer {api_key}"}
        reply = requests.post(f"{base_url}/chat/completions", json=body, headers=headers).json()
    return len(reply["choices"][0]["message"]["content"])


@pytest.mark.slow
def test_training_and_evaluation_keep_within_the_limit_with_the_same_results(runs, server):
    options = [*TALK, "eval.every=1", "eval.samples=4", "eval.temperature=1"]
    free = runs.train(*options)
    assert server.most >= 16
    assert {row["split"] for row in free.samples} == {"train", "eval"}
    assert all(row["reward"] >= 1 for row in free.samples)
    for limit in (8, 1):
        server.most = 0
        bounded = runs.train(*options, f"env.max_open={limit}")
        assert (server.most, server.live) == (limit, 0)
        assert bounded.samples == free.samples


@pytest.mark.parametrize(("policy", "status"), [("skip", 0), ("stop", 2)])
def test_a_failed_episode_gives_its_place_back(runs, server, policy, status):
    options = ["env.max_open=2", "env.kwargs.fails=true", f"env.on_failure={policy}"]
    runs.train(*TALK, *options, "eval.every=0", status=status)
    assert (server.most, server.live) == (2, 0)
    assert (server.opened == 16) == (policy == "skip")


@pytest.mark.slow
def test_it_bounds_agents(runs, server):
    runs.train(*STEP, f"agent.function={HERE}:agent", "eval.every=0", "env.max_open=3")
    assert (server.opened, server.most) == (16, 3)


@pytest.mark.slow
def test_two_ranks_keep_within_half_each(runs):
    options = [*TALK, "eval.every=0", "env.max_open=4", "env.kwargs.capacity=2"]
    arguments, path = runs.arguments(*options)
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    assert len(Run(path).samples) == 16


def test_the_ranks_share_it():
    def shares(max_open):
        worlds = [SimpleNamespace(rank=rank, size=3) for rank in range(3)]
        return [_share_of_rank(EnvConfig(max_open=max_open), each).max_open for each in worlds]

    assert shares(8) == [3, 3, 2]
    with pytest.raises(UserError, match="launch fewer ranks"):
        shares(2)


def test_it_is_refused_where_it_cannot_hold(runs):
    assert "all stay open" in runs.refusal(f"env.factory={HERE}:Session", "env.max_open=2")
