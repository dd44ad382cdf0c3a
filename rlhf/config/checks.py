"""Refuse values that are out of range, and keys that contradict each other."""

import math
import operator
import re

from rlhf.config.entries import data_entries, reward_entries
from rlhf.config.keys import OPTIONS
from rlhf.config.schema import Config, RewardSource
from rlhf.errors import UserError, refuse_first

_SECRET = re.compile(r"(key|token|secret|password|auth|sig|signature)=", re.IGNORECASE)
_VARIABLE = r"[A-Za-z_]\w*"
_EXACT = ("reverse", "forward")
_OF_TEXT = (
    *(
        "reward.",
        "vllm.",
        "critic.kind",
        "critic.name",
        "model.lora.",
        "model.attention",
        "model.activation",
    ),
    *("rollout.prompts", "rollout.max_", "rollout.stop", "rollout.compile", "rollout.samples"),
    *(
        "env.tools",
        "env.concurrency",
        "env.processes",
        "env.max_turn_tokens",
        "eval.samples",
        "algorithm.resample_rounds",
    ),
)
_BOUNDS = (
    ("least", "at least", operator.ge),
    ("above", "above", operator.gt),
    ("below", "below", operator.lt),
)


def check_ranges(config: Config) -> None:
    for key, entry in OPTIONS.items():
        value = operator.attrgetter(key)(config)
        if value is None:
            continue
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{key} must be a finite number, not {value}.")
        if (choices := entry.metadata["choices"]) and value not in choices:
            raise UserError(f"{key}={value} is not one of: {', '.join(choices)}.")
        for bound, words, holds in _BOUNDS:
            if entry.metadata[bound] is not None and not holds(value, entry.metadata[bound]):
                raise UserError(f"{key} must be {words} {entry.metadata[bound]}, not {value}.")


def check_combinations(config: Config) -> None:
    rollout, reward, kl = config.rollout, config.reward, config.kl
    chooses = config.model.kind == "choice"
    responses = (
        config.env.count * config.env.steps if chooses else rollout.prompts * rollout.samples
    )
    factors = "env.count x env.steps" if chooses else "rollout.prompts x rollout.samples"
    faults = [
        (
            not config.model.name,
            "No model: set model.name, or start from a recipe such as +recipe=quickstart.",
        ),
        (
            not (config.data.path or config.data.mixture or chooses),
            "No data: set data.path, or start from a recipe such as +recipe=quickstart.",
        ),
        (
            bool(config.data.path and config.data.mixture),
            "Set data.path or data.mixture, not both.",
        ),
        (
            config.stage == "rl" and not (reward.is_set or config.env.name or chooses),
            "No reward: set one of reward.function, reward.model, reward.url and reward.terms.",
        ),
        (
            config.stage == "reward_model" and reward.is_set,
            "stage=reward_model learns from the data's pairs and samples nothing, so it has no use for a reward.",
        ),
        (
            bool(reward.terms and (reward.function or reward.model or reward.url)),
            "reward.terms replaces reward.function, reward.model and reward.url. Make that reward a term too.",
        ),
        (
            (reward.on_failure == "score") != (reward.failure_score is not None),
            "reward.on_failure=score and reward.failure_score go together. Set both, or neither.",
        ),
        (
            config.update.minibatches > responses,
            f"update.minibatches={config.update.minibatches} is more than the {responses} responses of a step "
            f"({factors}). Lower it, or sample more.",
        ),
        (
            max(reward.min_length, reward.overlong_buffer) > rollout.max_new_tokens,
            "reward.min_length and reward.overlong_buffer must not pass "
            f"rollout.max_new_tokens={rollout.max_new_tokens}.",
        ),
        (
            "" in rollout.stop,
            "rollout.stop holds an empty string, which would end every response at once.",
        ),
        (
            kl.placement == "loss" and kl.estimator == "k1" and kl.coef > 0,
            "kl.estimator=k1 has no gradient towards the reference, so in the loss it anchors nothing. "
            "Set kl.estimator=k3 (or k2, k3_plus, k3_ratio), or kl.placement=reward.",
        ),
        (
            kl.target is not None and kl.coef == 0,
            "kl.target scales kl.coef, which is 0. Give kl.coef a start above 0.",
        ),
        (
            kl.target is not None and responses >= 5 * kl.horizon,
            f"kl.horizon={kl.horizon} is so short that a step of {responses} responses could make kl.coef negative. "
            f"Set it to {responses} or more.",
        ),
        (
            config.eval.samples > 1 and config.eval.temperature == 0,
            "eval.samples above 1 would repeat one greedy response. Set eval.temperature above 0.",
        ),
        (
            config.algorithm.resample_rounds > 0 and rollout.samples < 2,
            f"algorithm={config.algorithm.name} resamples groups whose scores are all equal, and a group of one "
            "always is. Set rollout.samples to 2 or more.",
        ),
        (bool(config.env.name and config.env.tools), "Set env.name or env.tools, not both."),
        (
            config.stage != "rl" and bool(rollout.max_staleness or config.vllm.urls),
            "rollout.max_staleness and vllm.urls apply to RL recipes only.",
        ),
        (
            rollout.compile and bool(rollout.max_staleness or config.vllm.urls),
            "rollout.compile applies to the built-in sampler at rollout.max_staleness=0. Set it to false.",
        ),
        (
            not all(re.fullmatch(r"https?://[^@?#\s]+", url) for url in config.vllm.urls),
            "vllm.urls must be addresses such as http://127.0.0.1:8000. For a key, use vllm.key_variable.",
        ),
        (
            not re.fullmatch(_VARIABLE, config.vllm.key_variable or "unused"),
            "vllm.key_variable is the name of an environment variable, not the key itself.",
        ),
        (
            kl.estimator in _EXACT and not chooses,
            f"kl.estimator={kl.estimator} sums over all choices, so it needs model.kind=choice. Set it to k1 or k3.",
        ),
    ]
    refuse_first(faults + (_choice_faults(config) if chooses else []))
    for section in ("mixture", "eval_sets"):
        data_entries(config.data, section)
    for name, (source, _) in reward_entries(reward).items():
        _check_source(source, f"reward.terms.{name}" if name else "reward")


def _choice_faults(config: Config) -> list[tuple[bool, str]]:
    has_labels, kl, default = bool(config.data.path or config.data.mixture), config.kl, Config()
    changed = [
        key
        for key in OPTIONS
        if operator.attrgetter(key)(config) != operator.attrgetter(key)(default)
    ]
    return [
        (
            config.stage not in ("rl", "sft"),
            f"model.kind=choice has no stage={config.stage}. Use rl or sft.",
        ),
        (
            config.stage == "rl" and not config.env.name,
            "No environment: set env.name to a Gymnasium id or a class.",
        ),
        (
            (config.stage == "sft" or config.supervised.start_epochs > 0) and not has_labels,
            "No labels to start from: set data.path, or supervised.start_epochs=0.",
        ),
        (
            config.stage == "rl" and (kl.coef > 0 or kl.measure) and kl.estimator not in _EXACT,
            "A choice policy's KL is exact. Name its direction with kl.estimator=reverse or forward, or set kl.coef=0.",
        ),
        (
            kl.coef > 0 and kl.placement != "loss",
            "The exact KL does not depend on the choice made, so it is no anchor in the reward. Set kl.placement=loss.",
        ),
        (
            config.algorithm.advantage.get("name") != "gae",
            "A choice policy needs ppo: its advantage must be gae.",
        ),
        (min(config.model.hidden, default=1) < 1, "model.hidden must list widths of at least 1."),
        *(
            (key.startswith(_OF_TEXT), f"{key} does not apply to model.kind=choice. Leave it out.")
            for key in changed
        ),
    ]


def _check_source(source: RewardSource, key: str) -> None:
    address = re.fullmatch(r"https?://([^/?#\s]+)[^?#\s]*(\?\S*)?", source.url or "http://unused")
    refuse_first(
        [
            (
                sum(map(bool, (source.function, source.model, source.url))) != 1,
                f"Set exactly one of {key}.function, {key}.model and {key}.url.",
            ),
            (
                source.label is not None and not source.model,
                f"{key}.label applies to {key}.model only.",
            ),
            (
                bool(source.kwargs) and not (source.function or source.judge),
                f"{key}.kwargs applies to a function or a judge only.",
            ),
            (
                bool(source.judge or source.key_variable) and not source.url,
                f"{key}.judge and {key}.key_variable need {key}.url.",
            ),
            (bool(source.rubric) and not source.judge, f"{key}.rubric needs {key}.judge."),
            (source.batch_size < 1, f"{key}.batch_size must be at least 1."),
            (
                address is None,
                f"{key}.url must be an address that starts with http:// or https://.",
            ),
            # None of these quotes the value, which may be a secret.
            (
                address is not None
                and ("@" in address[1] or bool(_SECRET.search(address[2] or ""))),
                f"{key}.url seems to hold a key, which would be saved with the config. Use {key}.key_variable.",
            ),
            (
                any(_SECRET.search(f"{name}=") for name in source.kwargs if "api" in name.lower()),
                f"{key}.kwargs holds an API key, which would be saved with the config. Read it from the environment.",
            ),
            (
                not re.fullmatch(_VARIABLE, source.key_variable or "unused"),
                f"{key}.key_variable is the name of an environment variable, not the key itself.",
            ),
        ]
    )
