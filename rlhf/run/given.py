"""The arguments of `rlhf.fit` as keys of a config. Importing this imports no torch."""

import inspect
from pathlib import Path
from typing import Any

from rlhf.config.keys import flatten
from rlhf.errors import UserError
from rlhf.rewards.naming import name_reward


class Given:
    """The keyword arguments of `rlhf.fit`, and the config keys that stand for them.

    Attributes:
        objects: What the config names as `python:NAME`, by that reference.
        values: The config's values by dotted key.
        peft_config: The settings of the adapter, if one is trained.
        callbacks: The references to add to `run.callbacks`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        peft_config: Any,
        reward: Any,
        dataset: Any,
        tools: Any,
        env: Any,
        environment_factory: Any,
        agent: Any,
        callbacks: Any,
    ) -> None:
        self.objects: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.peft_config = peft_config or getattr(model, "active_peft_config", None)
        numbered = enumerate(_as_list(callbacks or []), start=1)
        self.callbacks = [self._reference(f"callback_{number}", item) for number, item in numbered]

        if model is not None:
            self.values["model.name"] = self._reference("model", model)
        if tokenizer is not None:
            self.values["model.tokenizer"] = self._reference("tokenizer", tokenizer)
        if self.peft_config is not None:
            from rlhf.run.given_model import lora_keys

            self.values |= lora_keys(self.peft_config)
        if reward is not None:
            self._add_reward(reward)
        if dataset is not None:
            self._add_dataset(dataset)
        if tools:
            self._add_tools(tools)
        if env is not None:
            self._add_environment(env)
        if environment_factory is not None:
            self.values["env.factory"] = self._reference("factory", environment_factory)
        if agent is not None:
            self._add_agent(agent)

    def _reference(self, name: str, value: Any) -> str:
        """Return what a config calls the value. A name or a path stands for itself."""
        if isinstance(value, str | Path):
            return str(value)
        self.objects[f"python:{name}"] = value
        return f"python:{name}"

    def _add_reward(self, reward: Any) -> None:
        """Add one reward, or a list or mapping of terms. A term may be a (reward, weight) pair."""
        keys, functions = name_reward(reward)
        if "terms" in keys:
            self.values["reward.terms"] = {}  # This drops the recipe's terms.
        self.values |= flatten(keys, "reward.")
        self.objects |= functions

    def _add_tools(self, tools: Any) -> None:
        """Add the functions that the policy may call."""
        tools = _as_list(tools)
        names = [tool if isinstance(tool, str) else getattr(tool, "__name__", "") for tool in tools]
        for name, tool in zip(names, tools, strict=True):
            is_named_function = callable(tool) and name.isidentifier()
            if names.count(name) > 1 or not (isinstance(tool, str) or is_named_function):
                raise UserError(
                    f"The tool {tool!r} must be a function with a name of its own, since the "
                    "policy calls it by that name. Define it with def."
                )
        self.values["env.name"] = None
        self.values["env.tools"] = [
            self._reference(f"tool_{name}", tool) for name, tool in zip(names, tools, strict=True)
        ]

    def _add_environment(self, env: Any) -> None:
        """Add the class of the environment."""
        if not (isinstance(env, str) or inspect.isclass(env)):
            raise UserError(
                "Each episode gets an environment of its own, so env must be a class and not an "
                'instance. Give its arguments in overrides, as {"env.kwargs": {...}}.'
            )
        self.values["env.name"] = self._reference("env", env)

    def _add_agent(self, agent: Any) -> None:
        """Add the function that plays each episode."""
        if not (isinstance(agent, str) or callable(agent)):
            raise UserError(
                "agent must be a function that takes base_url and api_key, and not a "
                f"{type(agent).__name__}. Make the framework's agent inside such a function."
            )
        self.values["agent.function"] = self._reference("agent", agent)

    def _add_dataset(self, dataset: Any) -> None:
        from rlhf.data.given import as_splits, is_stream
        from rlhf.data.splits import EVAL_SPLITS

        splits = as_splits(dataset)
        if is_stream(splits.get("train")):
            self.values["data.path"] = self._reference("stream", dataset)
            self.values["data.shuffle"] = False
        else:
            self.values["data.path"] = self._reference("dataset", dataset)
        if splits.keys() & set(EVAL_SPLITS):
            self.values["data.eval_path"] = None


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]
