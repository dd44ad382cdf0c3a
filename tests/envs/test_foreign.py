"""Environments that were written for TRL and for OpenRLHF."""

import json
import time
from statistics import fmean
from typing import ClassVar

import pytest
import torch

import rlhf
from tests.agents import toy as task
from tests.helpers import launching
from tests.helpers.byte_models import END, byte_tokenizer, save_byte_model, user
from tests.helpers.running import Run, provided
from tests.helpers.scripted import script_policy

HERE = "tests.envs.test_foreign"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Register:
    """An environment for TRL, in which the order of calls matters."""

    made: ClassVar = []

    def __init__(self):
        self.made.append(self)

    def reset(self, prompt, start, **others):
        self.value = start
        self.others = others
        return f" It holds {start}."

    def add(self, amount: int) -> int:
        """Add to the register.

        Args:
            amount: What is added.
        """
        time.sleep(0.02)
        self.value += amount
        return self.value

    async def double(self) -> int:
        """Double the register."""
        self.value *= 2
        return self.value

    def get_reward(self):
        return self.value

    @property
    def broken(self):
        raise AssertionError("a property is no tool")


class Silent:
    def reset(self, **row):
        self.value = -1

    def wait(self) -> str:
        """Do nothing."""
        time.sleep(1)
        return ""


BOTH = {"register": Register, "silent": Silent}


def values(completions, environments):
    return [environment.value / 100 for environment in environments]


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return f"model.name={save_byte_model(folder, byte_tokenizer(), max_position_embeddings=2048)}"


@pytest.fixture
def options(byte_model, tmp_path):
    rows = [
        {"prompt": [user("Go.")], "start": 1, "environment": "register", "answer": "x"},
        {"prompt": [user("Go.")], "start": 5, "environment": "silent", "answer": "y"},
    ]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    sizes = ["rollout.prompts=2", "rollout.samples=2", "rollout.max_new_tokens=250"]
    return [byte_model, f"data.path={path}", "reward.function=null", "eval.every=0", *sizes]


def rollouts(runs, *options, count=1):
    with runs.trainer(*options) as trainer:
        found = [trainer.source.collect(0).samples for _ in range(count)]
    return [
        sorted(episodes, key=lambda each: each.transcript.columns["start"]) for episodes in found
    ]


def text_of(episode):
    return byte_tokenizer().decode(episode.tokens)


def test_methods_are_called_in_order_and_instances_are_scored_and_reused(
    runs, options, monkeypatch
):
    script_policy(
        monkeypatch,
        byte_tokenizer(),
        call("add", amount=2) + call("double") + "<end>",
        "Done.<end>",
    )
    monkeypatch.setattr(Register, "made", [])
    options += [f"env.factory={HERE}:Register", f"reward.function={HERE}:values"]
    for episodes in rollouts(runs, *options, "env.tools=[builtin:calculator]", count=2):
        assert [each.reward for each in episodes] == pytest.approx([6.06, 6.06, 14.14, 14.14])
        assert [each.score.extras["get_reward"] for each in episodes] == [6, 6, 14, 14]
        tools, _, conversation = text_of(episodes[0]).partition("[user]")
        names = [tool["function"]["name"] for tool in json.loads(tools)]
        assert names == ["calculator", "add", "double"]
        assert conversation.startswith("Go. It holds 1.<end>[assistant]")
        assert conversation.endswith("[tool]3<end>[tool]6<end>[assistant]Done.<end>")
    assert len(Register.made) == 4


def test_a_column_chooses_the_factory_and_its_tools(runs, options, monkeypatch):
    script_policy(monkeypatch, byte_tokenizer(), call("double") + "<end>", "Done.<end>")
    monkeypatch.setattr(Register, "made", [])
    options += [f"env.factory={HERE}:BOTH", f"reward.function={HERE}:values"]
    ((register, _, silent, _),) = rollouts(runs, *options)
    assert (register.reward, silent.reward) == pytest.approx((2.02, -0.01))
    assert '"wait"' not in text_of(register)
    assert '"add"' not in text_of(silent)
    assert "Error: there is no such tool. The tools are: wait" in text_of(silent)
    assert Register.made[0].others == {"answer": "x"}


def test_an_episode_that_is_cut_off_still_gets_its_own_reward(runs, options, monkeypatch):
    script_policy(monkeypatch, byte_tokenizer(), call("double") + "<end>", "Done.<end>")
    (episodes,) = rollouts(runs, *options, f"env.factory={HERE}:Register", "env.max_turns=1")
    assert [(each.reward, each.ending) for each in episodes[::2]] == [(2, "length"), (10, "length")]


def test_an_instance_in_which_a_call_timed_out_is_not_lent_again(runs, options, monkeypatch):
    script_policy(monkeypatch, byte_tokenizer(), call("wait") + "<end>", "Done.<end>")
    made = []

    def factory():
        made.append(Silent())
        return made[-1]

    options += [
        "env.factory=python:it",
        f"reward.function={HERE}:values",
        "env.timeout_seconds=0.3",
    ]
    with provided({"it": factory}):
        _, episodes = rollouts(runs, *options, count=2)
    assert "Error: no result in 0.3 seconds" in text_of(episodes[0])
    assert len(made) == 8


class Undocumented(Register):
    def halve(self, times):
        self.value /= 2**times


@pytest.mark.parametrize(
    ("factory", "option", "words"),
    [
        (Silent, "run.steps=1", "a get_reward method, or set reward.function"),
        (dict, "run.steps=1", "made a dict, which needs a method reset"),
        (Undocumented, "run.steps=1", "needs type hints, and a docstring"),
        ({"register": Register}, "run.steps=1", "A row has 'silent' in the column environment"),
        (Register, "env.kwargs.size=3", "unexpected keyword argument 'size'"),
        (Register, "reward.processes=true", "reward.processes=false"),
    ],
)
def test_a_mistake_in_a_factory_is_named(runs, options, factory, option, words):
    with provided({"it": factory}):
        assert words in runs.refusal(*options, "env.factory=python:it", option)


def test_gdpo_takes_an_instances_reward_as_one_more_term(runs, options):
    options += [f"env.factory={HERE}:Register", f"reward.function={HERE}:values", "algorithm=gdpo"]
    run = runs.train(*options, "run.steps=1", "rollout.max_new_tokens=3")
    assert run.column("reward/mean") == pytest.approx([3.03])


@pytest.mark.slow
def test_an_edited_get_reward_is_noticed_by_a_resume_and_by_the_cache(runs, options, tmp_path):
    path = tmp_path / "paying.py"
    options += [f"env.factory={path}:Paying", "algorithm=apo", "rollout.max_new_tokens=2"]
    for pay in (0.5, 100):
        path.write_text(
            f"from {HERE} import Silent\n"
            f"class Paying(Silent):\n    def get_reward(self): return {pay}\n"
        )
        run = runs.train(*options, "run.steps=1", name=str(pay))
        assert run.column("policy/loss") == pytest.approx([0], abs=1e-3)
    assert "The reward has changed" in runs.train(*options, name="0.5").output


@pytest.mark.slow
def test_a_dry_run_resets_and_scores_as_a_run_would(runs, options):
    options += ["run.dry=true", "rollout.max_new_tokens=4"]
    output = runs.train(
        *options, f"env.factory={HERE}:Register", f"reward.function={HERE}:values"
    ).output
    assert "to it is 1.01" in output
    assert "This was a dry run" in runs.train(*options, f"env.name={HERE}:AgentExecutor").output


class Secret:
    """It pays for a call of its method."""

    def reset(self, **row):
        self.has_looked = False

    def look(self) -> str:
        """Tell the secret."""
        self.has_looked = True
        return "a"

    def get_reward(self):
        return float(self.has_looked)


@pytest.fixture
def secret(tmp_path):
    options = task.save_task(tmp_path / "model")
    return [*options, f"env.factory={HERE}:Secret", "rollout.max_new_tokens=8"]


@pytest.mark.slow
def test_the_policy_learns_to_call_a_method(runs, secret):
    run = runs.train(*secret, "run.steps=4")
    rewards = run.column("reward/mean")
    assert rewards[0] < 0.6 < 0.9 < fmean(rewards[-2:])
    assert max(run.column("policy/logprob_gap")) < 1e-4


def test_fit_takes_a_factory_beside_tools(toy, byte_model, tmp_path, monkeypatch):
    script_policy(monkeypatch, byte_tokenizer(), call("double") + "<end>", "Done.<end>")
    overrides = {"run.dir": tmp_path / "run", "run.steps": 1, "rollout.max_new_tokens": 100}
    result = rlhf.fit(
        toy[0].removeprefix("+recipe="),
        overrides | {"rollout.prompts": 1, "eval.every": 0},
        model=byte_model.removeprefix("model.name="),
        dataset=[{"prompt": "Go.", "start": 4}],
        reward=values,
        tools=["builtin:calculator"],
        environment_factory=Register,
    )
    assert Run(result.path).column("reward/mean") == pytest.approx([8.08])


@pytest.mark.slow
def test_a_group_that_two_ranks_share_is_scored_where_its_instances_are(runs, secret):
    options = [*secret, "rollout.prompts=3", "run.steps=1"]
    alone = runs.train(*options)
    arguments, path = runs.arguments(*options)
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    assert Run(path).samples == alone.samples
    assert {sample["reward"] for sample in alone.samples} == {0, 1}


# OpenRLHF's classes are known by their names, so these stand in for them.
class AgentInstanceBase:
    async def reset(self, states):
        return states


class AgentExecutorBase:
    pass


class MultiTurnAgentExecutor(AgentExecutorBase):
    def __init__(self, agent_instance_cls):
        self.agent_instance_cls = agent_instance_cls


class Critic(AgentInstanceBase):
    seen: ClassVar = []

    async def step(self, states, **kwargs):
        self.seen.append(states)
        is_done = states["action_text"] == "Two."
        return {
            "rewards": torch.tensor(2.0 if is_done else -0.5),
            "scores": torch.tensor(1.0),
            "environment_feedback": "[user]Again.<end>[assistant]",
            "done": is_done,
            "sampling_params": states.get("sampling_params"),
            "extra_logs": {"label": torch.tensor(ord(states["label"]))},
        }


class Opener(Critic):
    async def reset(self, states):
        return {"observation": "[system]Hi.<end>" + states["observation"]}


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(Opener)


@pytest.mark.parametrize(("name", "start"), [("Critic", ""), ("AgentExecutor", "[system]Hi.<end>")])
def test_an_openrlhf_agent_reads_and_writes_markup(runs, options, monkeypatch, name, start):
    script_policy(monkeypatch, byte_tokenizer(), "One.<end>", "Two.<end>")
    monkeypatch.setattr(Critic, "seen", [])
    ((episode, *_),) = rollouts(runs, *options, f"env.name={HERE}:{name}")
    prompt = f"{start}[user]Go.<end>[assistant]"
    assert text_of(episode) == f"{prompt}One.<end>[user]Again.<end>[assistant]Two.<end>"
    assert episode.tokens.count(END) == text_of(episode).count("<end>")
    assert (episode.reward, episode.length, episode.ending) == (1.5, 10, "stop")
    assert episode.score.extras == {"turns": 2, "scores": 1, "label": ord("x")}
    histories = {states["observation_text"] for states in Critic.seen}
    assert histories == {prompt, f"{prompt}One.[user]Again.<end>[assistant]"}


def test_being_cut_off_does_not_escape_an_agents_penalty(runs, options):
    (episodes,) = rollouts(runs, *options, f"env.name={HERE}:Critic", "rollout.max_new_tokens=2")
    assert {(each.reward, each.ending) for each in episodes} == {(-0.5, "length")}


class Stopper(Critic):
    async def step(self, states):
        states["sampling_params"].stop = ["."]
        return await super().step(states)


class OwnLoop(AgentExecutorBase):
    pass


@pytest.mark.parametrize(
    ("name", "words"),
    [("Stopper", "cannot change sampling_params"), ("OwnLoop", "drives OpenRLHF's own engine")],
)
def test_what_an_openrlhf_agent_cannot_do_is_refused(runs, options, name, words):
    assert words in runs.refusal(*options, f"env.name={HERE}:{name}", "rollout.max_new_tokens=2")
