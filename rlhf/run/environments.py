"""Build what plays episodes of several turns: an environment, tools, or the user's agent."""

import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import Config, DataConfig, EnvConfig, SandboxConfig
from rlhf.config.schema.reward import PYTHON_TOOL
from rlhf.data.calls import find_call_parser
from rlhf.data.image_store import decode_with_images
from rlhf.data.prompts import Prompt
from rlhf.data.template import check_tool_results_are_shown, stop_ids, uses_template
from rlhf.distributed.sharing import even_share
from rlhf.distributed.world import World
from rlhf.envs.calculator import calculator
from rlhf.envs.calls import CallParser
from rlhf.envs.foreign import Factories, FactoryEpisode, OpenRlhfAgent, agent_class_of
from rlhf.envs.protocol import EnvRunner
from rlhf.envs.tasks.guess_number import GuessNumber
from rlhf.envs.tools import ToolUse, describe_tools
from rlhf.errors import UserError
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.rewards.forms import label_of
from rlhf.rewards.loading import Parameters, fingerprint
from rlhf.rollout.conversations import Conversations
from rlhf.rollout.episodes import Interaction
from rlhf.sandbox.opening import open_sandbox, python_tool
from rlhf.usercode.runner import Runner
from rlhf.usercode.workers import WorkerPool
from rlhf.utils.plugins import NO_OBJECTS, Objects, load_named, load_object, require_package
from rlhf.utils.threads import awaited

_AGENT_KEY = "agent.function"
# The longest prompt of a model that states no context.
_MAX_PROMPT_TOKENS = 2**17

RowOf = Callable[[Prompt], dict[str, Any]]


class EpisodeCode:
    """The functions and classes that the `env` and `agent` sections name, each loaded once.

    Attributes:
        tools: Those of `env.tools`, by the names that the policy calls them by.
        factories: Those of `env.factory`, each of which has made one instance.
        scoring: The functions that may decide a score, by which a resume notices other code.
    """

    def __init__(self, config: Config, objects: Objects = NO_OBJECTS) -> None:
        self._config = config
        env = config.env
        built_in = {"calculator": calculator, "python": python_tool(config.sandbox)}
        tools = [load_named(name, "env.tools", built_in, objects) for name in env.tools]
        self.tools = {tool.__name__: tool for tool in tools}
        self.scoring: list[Any] = []
        self._fingerprints: list[str] = []

        self._agent = None
        if config.agent.function:
            for package in ("uvicorn", "starlette", "openai", "llguidance"):
                require_package(package, _AGENT_KEY)
            self._agent = load_object(config.agent.function, _AGENT_KEY, objects)
            self.scoring.append(self._agent)

        self.factories = None
        if env.factory is not None:
            found = load_object(env.factory, "env.factory", objects, _is_factory)
            by_kind = found if isinstance(found, dict) else {None: found}
            makers = {kind: _with_kwargs(factory, env) for kind, factory in by_kind.items()}
            self.factories = Factories(f"env.factory={env.factory}", makers, self.tools)
            self.scoring += by_kind.values()
            for factory in by_kind.values():
                self._fingerprints += [env.factory, fingerprint(env.factory, factory)]
        if PYTHON_TOOL in env.tools:
            self._fingerprints.append(str(config.sandbox))

        self._environment = None
        if env.name is not None:
            if env.processes:
                raise UserError(
                    "env.processes=true is for env.tools. An environment keeps its state between "
                    "turns, so it stays in this process: set env.processes=false."
                )
            if ":" not in env.name:
                raise UserError(
                    f"env.name={env.name} must be FILE.py:CLASS. For a Gymnasium id, set "
                    "model.kind=choice."
                )
            self._environment = load_named(
                env.name, "env.name", {"guess_number": GuessNumber}, objects
            )

    def with_tools(self, data: DataConfig) -> DataConfig:
        """Return the `data` section with the run's tools among the chat template's arguments."""
        if not self._config.env.has_tools:
            return data
        schemas = self.factories.all_schemas if self.factories else describe_tools(self.tools)
        return replace(data, chat_template_kwargs=data.chat_template_kwargs | {"tools": schemas})

    def interaction(
        self, files: PolicyFiles, first: Prompt, prompt_limit: int | None, world: World
    ) -> Interaction | None:
        """Return what plays the episodes, or None if each is a single response."""
        config = replace(self._config, env=_share_of_rank(self._config.env, world))

        def is_stopping() -> bool:
            return bool(world.stop_signal)

        if self._agent is not None:
            return _agent(self._agent, config, files, prompt_limit, is_stopping)
        if not (config.env.has_tools or self._environment):
            return None
        runner, row_of = self.runner(files)
        if config.env.has_tools:
            _check_tools_are_shown(config, files, first)
        return Conversations(
            env_runner=runner,
            row_of=row_of,
            options=config.env,
            data=files.data,
            tokenizer=files.tokenizer,
            reader=files.reader,
            eos_ids=files.stop_ids,
            prompt_limit=prompt_limit,
            is_stopping=is_stopping,
            fingerprints=self._fingerprints,
        )

    def runner(self, files: PolicyFiles) -> tuple[EnvRunner, RowOf]:
        """Return what calls each episode's environment, and what `reset` is told of a prompt."""
        config, options = self._config, self._config.env
        columns = attrgetter("columns")
        if options.has_tools:
            parser = find_call_parser(files.tokenizer, files.data, files.stop_ids)
            if self.factories is not None:
                return _factory_runner(config, self.factories, parser), _row_with_prompt
            return tool_runner(self.tools, options, config.sandbox, parser), columns
        name = f"env.name={options.name}"
        found: Any = self._environment
        if inspect.isclass(found) and (agent_class := agent_class_of(found)):
            return _openrlhf_agents(name, agent_class, config, files.tokenizer)
        _check_environment_class(found, options)
        return EnvRunner(name, _with_kwargs(found, options), options.timeout_seconds), columns


def _share_of_rank(options: EnvConfig, world: World) -> EnvConfig:
    """Return the options with this rank's part of `max_open`, which also bounds its agents."""
    if options.max_open is None:
        return options
    if options.max_open < world.size:
        raise UserError(
            f"Each of the {world.size} ranks plays episodes, and env.max_open={options.max_open} "
            "counts them all. Raise it, or launch fewer ranks."
        )
    share = even_share(options.max_open, world.rank, world.size)
    count = share.stop - share.start
    return replace(options, max_open=count, concurrency=min(options.concurrency, count))


def tool_runner(
    tools: dict[str, Callable[..., Any]],
    options: EnvConfig,
    sandbox: SandboxConfig,
    call_parser: CallParser | None = None,
) -> EnvRunner:
    """Return the runner of episodes that call the functions of `env.tools`."""
    make = partial(_tool_use(options, sandbox, call_parser), tools)
    # Each call of a tool has the limit, and passing it gives an observation. A turn needs none.
    return EnvRunner("env.tools", make, math.inf, reads_markup=True)


def _check_tools_are_shown(config: Config, files: PolicyFiles, first: Prompt) -> None:
    text = decode_with_images(files.tokenizer, first.tokens)
    for tool in files.data.chat_template_kwargs["tools"]:
        name = tool["function"]["name"]
        if name not in text:
            raise UserError(
                f"The chat template of {config.model.name} does not show the model its tools. "
                f"Describe {name}, and how to call it, in data.system_prompt."
            )
    check_tool_results_are_shown(files.tokenizer, files.data)


def _tool_use(
    options: EnvConfig, sandbox: SandboxConfig, call_parser: CallParser | None
) -> Callable[..., ToolUse]:
    """Return a function that makes an episode's `ToolUse` from its tools."""
    if PYTHON_TOOL in options.tools:
        open_sandbox(sandbox)  # Later, its refusal would only be an observation.
    return partial(
        ToolUse,
        seconds=options.timeout_seconds,
        runner=Runner("env", options.timeout_seconds, options.concurrency),
        workers=WorkerPool("env.processes") if options.processes else None,
        parser=call_parser,
    )


def _factory_runner(
    config: Config, factories: Factories, call_parser: CallParser | None
) -> EnvRunner:
    make_tool_use = partial(_tool_use(config.env, config.sandbox, call_parser), in_order=True)
    return EnvRunner(
        factories.name,
        partial(FactoryEpisode, factories, make_tool_use),
        config.env.timeout_seconds,
        reads_markup=True,
        begin_rollout=factories.begin_rollout,
    )


def _row_with_prompt(prompt: Prompt) -> dict[str, Any]:
    """In TRL every row has a `prompt`, whatever our data calls that column."""
    return prompt.columns | {"prompt": prompt.content}


def _openrlhf_agents(
    name: str, agent_class: type, config: Config, tokenizer: PreTrainedTokenizerBase
) -> tuple[EnvRunner, RowOf]:
    rollout = config.rollout
    sampling = {
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
        "max_tokens": rollout.max_new_tokens,
        "stop": list(rollout.stop),
    }

    def row_of(prompt: Prompt) -> dict[str, Any]:
        text = decode_with_images(tokenizer, prompt.tokens, skip_special_tokens=False)
        return {"observation": text, "label": label_of(prompt)}

    make = partial(OpenRlhfAgent, _with_kwargs(agent_class, config.env), sampling)
    # An agent may punish a wrong reply, which being cut off must not escape.
    runner = EnvRunner(name, make, config.env.timeout_seconds, hears_cut_off=True)
    return runner, row_of


def _is_factory(found: Any) -> bool:
    if isinstance(found, dict):
        return bool(found) and all(map(callable, found.values()))
    return callable(found)


def _with_kwargs(factory: Callable[..., Any], options: EnvConfig) -> Callable[[], Any]:
    return lambda: factory(**deepcopy(options.kwargs))


def _check_environment_class(environment_class: Any, options: EnvConfig) -> None:
    for method in ("reset", "step"):
        if not callable(getattr(environment_class, method, None)):
            raise UserError(
                f"env.name={options.name} must be a class with reset(row, seed) and step(reply) "
                "methods. If it was written for TRL, give it as env.factory."
            )
    try:
        inspect.signature(environment_class).bind(**options.kwargs)
    except TypeError as error:
        raise UserError(f"env.kwargs do not fit {options.name}: {error}.") from None


def _agent(
    function: Callable[..., Any],
    config: Config,
    files: PolicyFiles,
    prompt_limit: int | None,
    is_stopping: Callable[[], bool],
) -> Interaction:
    """Check the agent's function. Its server is not started yet."""
    # Agents need an extra.
    from rlhf.rollout.agents.codec import ChatCodec, with_any_tool
    from rlhf.rollout.agents.grammars import Grammars
    from rlhf.rollout.agents.session import ARGUMENTS, Agent

    # An agent may bring tools, so a reply also ends at the token that ends a call.
    tokenizer, data = files.tokenizer, files.data
    with_tools = with_any_tool(data) if uses_template(tokenizer, data) else data
    files.stop_ids = stop_ids(tokenizer, with_tools, files.eos_ids)

    reference = str(config.agent.function)
    name = f"{_AGENT_KEY}={reference}"
    parameters = Parameters(function)
    unknown = [required for required in parameters.required if required not in ARGUMENTS]
    if unknown:
        raise UserError(
            f"{name} needs the argument {unknown[0]}. It can be given: {', '.join(ARGUMENTS)}."
        )
    if not (parameters.accepts("base_url") and parameters.accepts("api_key")):
        raise UserError(
            f"{name} must take base_url and api_key, and give both to its OpenAI client. Each "
            "episode has its own."
        )

    def call(offered: dict[str, Any]) -> Any:
        arguments = {key: value for key, value in offered.items() if parameters.accepts(key)}
        return awaited(function(**arguments))

    obstacle = None
    if config.vllm.is_used:
        obstacle = (
            "Training needs the tokens that the grammar allowed at each step, and vLLM does not "
            "send those. Set 'vllm.urls=[]' and vllm.colocate=false."
        )
    elif config.teacher.url is not None:
        obstacle = (
            "A served teacher cannot score within the tokens that a grammar allows. Set "
            "teacher.url=null to load the teacher."
        )
    grammars = Grammars(tokenizer, files.stop_ids, files.reader.markup, obstacle)

    max_prompt_tokens = prompt_limit or _MAX_PROMPT_TOKENS
    return Agent(
        name=name,
        function=call,
        fingerprints=[name, fingerprint(reference, function), str(max_prompt_tokens)],
        options=config.env,
        codec=ChatCodec(tokenizer, config.data, files.stop_ids, grammars),
        reader=files.reader,
        max_prompt_tokens=max_prompt_tokens,
        needs_reward=config.algorithm.uses_reward and not config.reward.is_set,
        is_stopping=is_stopping,
        longest_prompt=config.data.max_prompt_tokens,
    )
