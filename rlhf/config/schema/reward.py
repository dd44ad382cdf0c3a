"""The options of the reward, and of the sandbox that runs a response's programs."""

from dataclasses import dataclass
from typing import Any

from rlhf.config.schema.option import Tag, option

CODE_REWARD = "builtin:code"
PYTHON_TOOL = "builtin:python"
FORMATS = ("auto", "chat", "text", "pair", "policy")


@dataclass(frozen=True)
class RewardSource:
    """One source of scores: a function, a reward model, a reward server or a judge."""

    function: str | None = option(
        None,
        "The reward function, as `FILE.py:NAME`, `package.module:NAME` or `builtin:NAME`.",
        tags=Tag.REWARD | Tag.PUBLIC | Tag.VSTAR,
    )
    kwargs: dict[str, Any] = option(
        {},
        "Extra keyword arguments of the reward function, or extra fields of a judge's request.",
        tags=Tag.REWARD | Tag.VSTAR,
    )
    model: str | None = option(
        None,
        "The hub id or folder of a sequence classifier to use as the reward model.",
        tags=Tag.REWARD | Tag.PATH | Tag.VSTAR,
    )
    label: str | None = option(
        None,
        "The name or index of the reward model's label whose probability is the score. Null "
        "scores its single logit.",
        tags=Tag.REWARD | Tag.VSTAR,
    )
    format: str = option(
        "auto",
        "How a reward model reads a prompt and its response: in its chat template, as one text, or "
        "as a pair. `auto` is the way that it was trained, and `policy` is `chat` if both it and "
        "the policy have a template, or else `text`.",
        choices=FORMATS,
        tags=Tag.REWARD,
        read_by=("rl", "sampling", "reward_model"),
    )
    truncate: bool = option(
        False,
        "If true, a text that is too long for the reward model is cut to fit. Otherwise a run in "
        "which a prompt leaves no room for a whole response is refused, and any other text that "
        "is too long follows `reward.on_failure`.",
    )
    url: str | None = option(
        None,
        "The address of a reward server that speaks OpenRLHF's protocol, or the base address of a "
        "judge.",
        tags=Tag.REWARD | Tag.VSTAR,
    )
    batch_size: int = option(
        1, "The number of responses in one request to a reward server.", least=1
    )
    judge: str | None = option(
        None,
        "The name of the judge model. Setting it makes `reward.url` an OpenAI-compatible endpoint.",
        tags=Tag.REWARD | Tag.VSTAR,
    )
    rubric: str | None = option(
        None,
        "What the judge is asked to rate. The text may name the row's columns, as in `{answer}`.",
        tags=Tag.REWARD | Tag.VSTAR,
    )
    key_variable: str | None = option(
        None, "The name of the environment variable that holds the API key for `reward.url`."
    )


@dataclass(frozen=True)
class RewardConfig(RewardSource):
    """How responses are scored, what happens when scoring fails, and how scores are shaped."""

    terms: dict[str, Any] = option(
        {},
        "Named rewards whose weighted sum is the score. Each has a `weight` and its own "
        "`function`, `model` or `url` with their options.",
        tags=Tag.REWARD | Tag.VSTAR,
    )
    timeout_seconds: float = option(180.0, "The time limit of one call of a reward.", above=0)
    retries: int = option(2, "How many more times a failed call of a reward is tried.", least=0)
    concurrency: int = option(
        16,
        "The most requests, or calls of an async verl-style function, that a rank has in flight "
        "at once.",
        least=1,
    )
    threads: bool = option(
        False,
        "If true, a synchronous verl-style function is called from `reward.concurrency` threads "
        "at once.",
    )
    processes: bool = option(
        False,
        "If true, reward functions are called in worker processes, which are killed when they "
        "pass `reward.timeout_seconds`.",
    )
    on_failure: str = option(
        "stop",
        "What happens when a reward's last try fails: the run stops, the response is skipped, or "
        "it scores `reward.failure_score`. With `skip`, a row that a built-in reward cannot judge "
        "is left unscored, and does not refuse the run.",
        choices=("stop", "skip", "score"),
        tags=Tag.VSTAR,
    )
    failure_score: float | None = option(
        None, "The score of a failed reward term when `reward.on_failure=score`.", tags=Tag.VSTAR
    )
    normalize: bool = option(
        False,
        "If true, scores are standardised by the mean and standard deviation of all scores so far.",
        tags=Tag.VSTAR,
    )
    clip: float | None = option(
        None,
        "Scores are clipped to plus and minus this value, after any normalisation. Null turns "
        "clipping off.",
        above=0,
        tags=Tag.VSTAR,
    )
    unfinished_score: float | None = option(
        None,
        "The score that replaces that of a response cut off at the length limit. Null keeps the "
        "reward's score.",
        tags=Tag.VSTAR,
    )
    unfinished_penalty: float = option(
        0.0,
        "This is subtracted from the score of a response cut off at the length limit.",
        least=0,
        tags=Tag.VSTAR,
    )
    mask_unfinished: bool = option(
        False,
        "If true, responses cut off at the length limit are left out of the loss.",
        tags=Tag.VSTAR,
    )
    min_length: int = option(
        0,
        "A response with fewer tokens than this scores `reward.unfinished_score`, or -1 if that "
        "is null.",
        least=0,
        tags=Tag.VSTAR,
    )
    overlong_buffer: int = option(
        0,
        "A length penalty grows linearly over this many tokens before the length limit. 0 turns "
        "it off.",
        least=0,
        tags=Tag.VSTAR,
    )
    overlong_factor: float = option(
        1.0,
        "The size that the penalty of `reward.overlong_buffer` reaches at the length limit.",
        least=0,
        tags=Tag.VSTAR,
    )

    @property
    def is_set(self) -> bool:
        return bool(self.function or self.model or self.url or self.terms)


@dataclass(frozen=True)
class SandboxConfig:
    """How `builtin:code` and `builtin:python` run programs. By default bubblewrap confines them."""

    url: str | None = option(
        None, "The address of a SandboxFusion server, which then runs the programs."
    )
    unconfined: bool = option(
        False,
        "If true, programs run without bubblewrap, with your own rights to files and the network.",
    )
    timeout_seconds: float = option(
        10.0, "The time limit of one run of a program, by the wall clock.", above=0, below=86400
    )
    memory_mb: int = option(
        1024, "The address space that each process of a program may have, in MiB.", least=64
    )
    processes: int = option(
        8, "The most processes and threads that a program may have at once.", least=2, below=1024
    )
    output_mb: int = option(
        8, "The most that a program may print, or write to one file, in MiB.", least=1
    )
