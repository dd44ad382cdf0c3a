"""The options of sampling, and of the environments that the policy acts in."""

from dataclasses import dataclass
from typing import Any

from rlhf.config.schema.option import EVERY_RUN, Tag, option


@dataclass(frozen=True)
class RolloutConfig:
    """How many responses a step samples, and how they are sampled."""

    prompts: int = option(
        32, "The number of prompts in a step, over all ranks.", least=1, tags=Tag.LANGUAGE
    )
    samples: int = option(
        1, "The number of responses sampled for each prompt.", least=1, tags=Tag.LANGUAGE
    )
    max_new_tokens: int = option(
        256,
        "The most tokens in a response. In a conversation it bounds everything after the prompt, "
        "and with an agent each reply.",
        least=1,
        tags=Tag.EVALUATION | Tag.ENCODING | Tag.LANGUAGE | Tag.RECORDED,
        read_by=("rl", "sampling"),
    )
    temperature: float = option(
        1.0,
        "The temperature of sampling, which also applies to every log-probability in training.",
        above=0,
    )
    top_p: float = option(
        1.0,
        "Each token is sampled and trained among the likeliest ones whose probabilities add up to "
        "this. Unless `rollout.top_k` is set, at most 512 are kept.",
        above=0,
        tags=Tag.LANGUAGE,
    )
    top_k: int | None = option(
        None,
        "Each token is sampled and trained among this many likeliest ones. Null sets no limit.",
        least=2,
        tags=Tag.LANGUAGE,
    )
    stop: list[str] = option(
        [],
        "Strings that end a response, as the EOS tokens do.",
        tags=Tag.EVALUATION | Tag.LANGUAGE | Tag.RECORDED,
        read_by=("rl", "sampling"),
    )
    max_rows: int | None = option(
        None,
        "The most responses that a rank decodes at once, which bounds the memory of the KV cache. "
        "Null means up to 256, in a cache for 64 of full length or one that fits a GPU's memory.",
        least=1,
        tags=Tag.INCIDENTAL | Tag.LANGUAGE,
        read_by=("rl", "sampling"),
    )
    max_staleness: int = option(
        0,
        "Sampling and scoring may run this many steps ahead of training. 0 keeps them on-policy.",
        least=0,
        tags=Tag.LANGUAGE,
    )

    carry_over: bool = option(
        False,
        "If true, a step starts once enough groups have finished, and unfinished responses go on "
        "under the next weights. Their older tokens are corrected for.",
        tags=Tag.LANGUAGE,
    )

    @property
    def full_rows(self) -> int:
        """The responses of full length that a sampler has room for."""
        return self.max_rows or 64

    @property
    def is_truncated(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


@dataclass(frozen=True)
class VllmConfig:
    """The vLLM servers, or the vLLM engine, that sample in place of the built-in engine."""

    urls: list[str] = option(
        [], "The addresses of vLLM servers to sample on. With none, each rank samples itself."
    )
    colocate: bool = option(
        False,
        "If true, each rank samples with a vLLM engine in its own process, which sleeps while the "
        "policy trains.",
    )
    memory_fraction: float = option(
        0.5,
        "The share of a GPU's memory that a colocated engine takes while it is awake, for a whole "
        "copy of the policy and its cache.",
        above=0,
        below=1,
    )
    engine_args: dict[str, Any] = option(
        {}, "Further arguments of `vllm.LLM` for a colocated engine, such as `enforce_eager`."
    )
    folder: str | None = option(
        None,
        "The folder where new weights are put for the vLLM servers to read. Null means the run "
        "folder.",
        tags=Tag.PATH,
    )
    key_variable: str | None = option(
        None, "The name of the environment variable that holds the vLLM servers' API key."
    )
    timeout_seconds: float = option(
        600.0, "The time limit of one request to a vLLM server.", above=0
    )
    retries: int = option(
        10,
        "How many more times a failed request is tried, after pauses that double from 0.5 to 30 "
        "seconds.",
        least=0,
    )
    tolerance: float | None = option(
        None,
        "The most nats by which a server's log-probabilities may differ from the trainer's. Null "
        "picks a limit for its precision.",
        above=0,
    )

    @property
    def is_used(self) -> bool:
        """Whether vLLM samples, in either way."""
        return self.colocate or bool(self.urls)


@dataclass(frozen=True)
class AgentConfig:
    """The agent that plays each episode, by calling the policy as it would call OpenAI."""

    function: str | None = option(
        None,
        "The agent, as `FILE.py:NAME`. It is called with those of `row`, `seed`, `base_url`, "
        "`api_key` and `model` that it names, and returns a reward, or None to leave that to the "
        "run's. The `env` section holds its limits.",
        tags=Tag.FIXED | Tag.ROWS,
    )


@dataclass(frozen=True)
class EnvConfig:
    """The environment or the tools that the policy interacts with over several turns."""

    name: str | None = option(
        None,
        "The environment or an OpenRLHF agent, as `FILE.py:CLASS` or `builtin:NAME`, or for a "
        "choice policy a Gymnasium id.",
        tags=Tag.FIXED | Tag.ROWS | Tag.PUBLIC | Tag.VSTAR,
    )
    kwargs: dict[str, Any] = option(
        {},
        "The keyword arguments that the environment is created with.",
        tags=Tag.EVALUATION | Tag.VSTAR,
    )
    tools: list[str] = option(
        [],
        "Functions that the policy may call, each `FILE.py:NAME`, `builtin:calculator` or "
        "`builtin:python`. They take the place of `env.name`.",
        tags=Tag.EVALUATION | Tag.LANGUAGE | Tag.VSTAR,
        read_by=EVERY_RUN,
    )
    max_turns: int | None = option(
        None,
        "The most turns in an episode. Null means 8 in a conversation, 32 calls for an agent, and "
        "for a choice policy the registered limit or 1000.",
        least=1,
        tags=Tag.EVALUATION | Tag.VSTAR,
    )
    max_turn_tokens: int | None = option(
        None,
        "The most tokens in one reply of the policy. A longer reply is cut there and passed to "
        "the environment.",
        least=1,
        tags=Tag.LANGUAGE | Tag.VSTAR,
    )
    timeout_seconds: float = option(
        60.0,
        "The time limit of a tool call, of an environment's `step`, and of a conversation "
        "environment's `reset` and `close`. An agent has this long after each reply to call "
        "again or to return.",
        above=0,
        tags=Tag.VSTAR,
    )
    on_failure: str = option(
        "stop",
        "What happens when an environment or an agent raises an error or passes its time limit: "
        "the run stops, or the episode is skipped.",
        choices=("stop", "skip"),
    )
    concurrency: int = option(
        32,
        "The most agents, or calls of a conversation's environments or of tools, that run at once "
        "on a rank.",
        least=1,
        tags=Tag.LANGUAGE,
    )
    max_open: int | None = option(
        None,
        "The most episodes that have an environment open or an agent running at once, over all "
        "ranks, as a server with few sessions needs. Null opens all environments at once.",
        least=1,
        tags=Tag.LANGUAGE | Tag.INCIDENTAL,
    )
    processes: bool = option(
        False,
        "If true, tools are called in worker processes, which are killed when they pass "
        "`env.timeout_seconds`.",
        tags=Tag.LANGUAGE,
    )
    count: int = option(
        8,
        "The number of environments that a choice policy plays side by side, over all ranks.",
        least=1,
        tags=Tag.VSTAR,
        read_by=("choice",),
    )
    steps: int = option(
        128,
        "The number of steps that a choice policy takes in each environment during one rollout.",
        least=1,
        tags=Tag.VSTAR,
        read_by=("choice",),
    )
    factory: str | None = option(
        None,
        "What TRL calls `environment_factory`, as `FILE.py:NAME`: a class whose public methods are "
        "tools, or a dictionary of them from which the column `environment` chooses.",
        tags=Tag.FIXED | Tag.ROWS | Tag.LANGUAGE | Tag.PUBLIC,
        read_by=EVERY_RUN,
    )

    @property
    def has_tools(self) -> bool:
        """Whether the policy calls functions or methods, until it replies without a call."""
        return bool(self.tools or self.factory)
