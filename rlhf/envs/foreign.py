"""Environments that were written for other trainers: TRL's factories and OpenRLHF's agents."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from rlhf.envs.protocol import Feedback, Markup, ToolOpening
from rlhf.envs.tools import ToolUse, describe_tools
from rlhf.errors import UserError
from rlhf.usercode.failures import describe_failure
from rlhf.usercode.runner import clock
from rlhf.utils.threads import awaited

Tools = dict[str, Callable[..., Any]]

_CHOOSING_COLUMN = "environment"


class Factories:
    """Makes instances and lends them to episodes. As in TRL, an instance is made once and reused.

    Args:
        name: What messages call the factories.
        factories: The factory for each value of the column `environment`, or one under None.
        shared_tools: The functions that every episode may call beside its instance's methods.

    Attributes:
        schemas: For each factory, the descriptions of the tools that its episodes have.
        has_reward: Whether any factory's instances have a `get_reward` method.
    """

    def __init__(
        self, name: str, factories: dict[str | None, Callable[[], Any]], shared_tools: Tools
    ) -> None:
        self.name = name
        self._factories = factories
        self._shared_tools = shared_tools
        self._idle: dict[str | None, list[Any]] = defaultdict(list)
        self._returned: list[tuple[str | None, Any]] = []
        self.schemas: dict[str | None, list[dict[str, Any]]] = {}
        self.has_reward = False
        for kind in factories:
            instance = self._probe(kind)
            self.schemas[kind] = describe_tools(self.tools_of(instance), name)
            self.has_reward |= hasattr(instance, "get_reward")
            self._idle[kind].append(instance)

    @property
    def all_schemas(self) -> list[dict[str, Any]]:
        """The descriptions of the tools of all the factories, with each name once."""
        schemas = [schema for schemas in self.schemas.values() for schema in schemas]
        return list({schema["function"]["name"]: schema for schema in schemas}.values())

    def tools_of(self, instance: Any) -> Tools:
        """Return the tools of an instance's episode, by name."""
        # The class is searched, since searching the instance would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        return self._shared_tools | {
            name: getattr(instance, name)
            for name in names
            if not name.startswith("_") and name not in ("reset", "get_reward")
        }

    def pop_kind(self, row: dict[str, Any]) -> str | None:
        """Return the key of a row's factory, and take the column that chose it out of the row."""
        if None in self._factories:
            return None
        kind = row.pop(_CHOOSING_COLUMN, None)
        if not isinstance(kind, str) or kind not in self._factories:
            raise UserError(
                f"A row has {kind!r} in the column {_CHOOSING_COLUMN}, which must name one of the "
                f"factories of {self.name}: {', '.join(map(str, self._factories))}."
            )
        return kind

    def lend(self, kind: str | None) -> Any:
        """Return an idle instance, or else a new one. Any thread may call this."""
        try:
            return self._idle[kind].pop()
        except IndexError:
            return self._factories[kind]()

    def take_back(self, kind: str | None, instance: Any) -> None:
        """Keep an instance for a later rollout. Until then, rewards may still read it."""
        self._returned.append((kind, instance))

    def begin_rollout(self) -> None:
        """Let the instances of earlier rollouts be lent again."""
        while self._returned:
            kind, instance = self._returned.pop()
            self._idle[kind].append(instance)

    def _probe(self, kind: str | None) -> Any:
        try:
            instance = self._factories[kind]()
        except Exception as error:
            raise UserError(f"{self.name} {describe_failure(error)}.") from error
        if not callable(getattr(instance, "reset", None)):
            raise UserError(
                f"{self.name} made a {type(instance).__name__}, which needs a method reset(**row)."
            )
        return instance


class FactoryEpisode:
    """The `Environment` of one episode, which borrows an instance and calls its methods in turn."""

    def __init__(self, factories: Factories, make_tool_use: Callable[[Tools], ToolUse]) -> None:
        self._factories = factories
        self._make_tool_use = make_tool_use
        self._tool_use: ToolUse | None = None

    def reset(self, row: dict[str, Any], seed: int) -> ToolOpening:
        factories = self._factories
        self._kind = factories.pop_kind(row)
        self._instance = factories.lend(self._kind)
        text = awaited(self._instance.reset(**row))
        if not isinstance(text, str | None):
            raise TypeError(f"reset must return text or None, not a {type(text).__name__}")
        self._tool_use = self._make_tool_use(factories.tools_of(self._instance))
        return ToolOpening(text or "", factories.schemas[self._kind], self._instance)

    def step(self, reply: str) -> Feedback:
        assert self._tool_use is not None
        with clock.paused():  # Each call of a tool has a time limit of its own.
            return self._tool_use.step(reply)

    def close(self) -> None:
        # An instance whose reset failed, or in which a call may still run, is not used again.
        if self._tool_use is not None and not self._tool_use.has_timed_out:
            self._factories.take_back(self._kind, self._instance)


def own_reward(environments: list[Any]) -> list[Any]:
    """Return what each instance's `get_reward` gives, or None if it has no such method."""
    return [
        awaited(instance.get_reward()) if hasattr(instance, "get_reward") else None
        for instance in environments
    ]


def agent_class_of(candidate: Any) -> type | None:
    """Return the agent that an OpenRLHF class is or executes, or None for any other class."""
    bases = {base.__name__ for base in inspect.getmro(candidate)}
    if "AgentInstanceBase" in bases:
        return candidate
    if "MultiTurnAgentExecutor" in bases:
        return candidate().agent_instance_cls
    if "AgentExecutorBase" in bases:
        raise UserError(
            f"{candidate.__name__} drives OpenRLHF's own engine. Name an AgentInstanceBase class "
            "as env.name, or write its loop as an agent.function."
        )
    return None


class OpenRlhfAgent:
    """The `Environment` around one agent. Its row holds the `observation` and the `label`.

    Args:
        make_agent: Makes the agent.
        sampling: The run's sampling settings, under vLLM's names.
    """

    def __init__(self, make_agent: Callable[[], Any], sampling: dict[str, Any]) -> None:
        self._agent = make_agent()
        self._sampling = SimpleNamespace(**sampling)

    def reset(self, row: dict[str, Any], seed: int) -> Markup | None:
        prompt = row["observation"]
        self._label = row["label"]
        self._text = _text_under("observation", awaited(self._agent.reset(row)))
        return None if self._text == prompt else Markup(self._text)

    def step(self, reply: str) -> Feedback:
        sampling = deepcopy(self._sampling)
        states = {
            "observation_text": self._text,
            "action_text": reply,
            "label": self._label,
            "sampling_params": sampling,
        }
        result = awaited(self._agent.step(states))
        feedback = _text_under("environment_feedback", result)
        if result.get("environment_images"):
            raise ValueError("environment_images are not supported: feedback may hold only text")
        if any(
            each and each != self._sampling for each in (sampling, result.get("sampling_params"))
        ):
            raise ValueError(
                "an agent cannot change sampling_params. Set rollout.stop, rollout.temperature or "
                "env.max_turn_tokens for the whole run"
            )
        self._text += reply + feedback
        metrics = {"scores": result.get("scores")} | (result.get("extra_logs") or {})
        return Feedback(Markup(feedback), result["rewards"], result["done"], metrics)


def _text_under(key: str, result: Any) -> str:
    if not (isinstance(result, dict) and isinstance(result.get(key), str)):
        raise TypeError(f"the agent must return a dictionary with text under {key}")
    return result[key]
