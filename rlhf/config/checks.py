"""Refuse values that are out of range, and keys that contradict each other."""

import operator
import re
from collections.abc import Collection

from rlhf.config.entries import data_entries, judge_entries, reward_entries
from rlhf.config.keys import OPTIONS, Tag, tagged
from rlhf.config.schema import (
    Config,
    KLConfig,
    ModelConfig,
    ParallelConfig,
    RewardConfig,
    RewardSource,
)
from rlhf.config.schema.data import NO_ROWS
from rlhf.config.schema.option import check_value
from rlhf.config.schema.run import is_lower_better
from rlhf.errors import UserError, refuse_first
from rlhf.utils.plugins import require_package

_CREDENTIAL_PARAMETER = re.compile(
    r"(key|token|secret|password|auth|sig|signature)=", re.IGNORECASE
)
_VARIABLE_NAME = r"[A-Za-z_]\w*"
_EVALUATION_METRICS = ("accuracy", "dropped", "examples", "gap", "length", "prompts", "success")


def check_teacher(config: Config) -> None:
    """Check the `teacher` section, and an algorithm that learns from nothing else."""
    teacher = config.teacher
    algorithm = config.algorithm
    is_served = teacher.url is not None
    refuse_first(
        [
            (teacher.beta > 1, f"teacher.beta must be at most 1, not {teacher.beta}."),
            (
                is_served and not re.fullmatch(r"https?://[^@?#\s]+", str(teacher.url)),
                "teacher.url must be an address such as http://127.0.0.1:8001. For a key, use "
                "teacher.key_variable.",
            ),
            (
                not re.fullmatch(r"[A-Za-z_]\w*", teacher.key_variable or "unused"),
                "teacher.key_variable is the name of an environment variable, not the key itself.",
            ),
            (
                is_served and not teacher.name,
                "teacher.url needs teacher.name, which is the model's name on that server.",
            ),
            (
                is_served and teacher.form == "full",
                "teacher.form=full needs the whole vocabulary at every token, which a server does "
                "not send. Set teacher.form=sampled, or teacher.url=null to load the teacher.",
            ),
            (
                is_served and (config.rollout.temperature != 1 or config.rollout.is_truncated),
                "A server scores tokens at temperature 1 and among the whole vocabulary, and the "
                "policy must be scored alike. Set rollout.temperature=1 and leave out "
                "rollout.top_p and rollout.top_k, or set teacher.url=null to load the teacher.",
            ),
            (
                is_served and teacher.quantization is not None,
                "teacher.quantization does not apply to a server. Quantise the teacher there.",
            ),
            (
                teacher.quantization is not None and config.parallel.mode == "fsdp2",
                "teacher.quantization cannot be sharded. Set parallel.mode=ddp, or leave it out.",
            ),
            (
                not algorithm.uses_reward
                and config.kl.placement == "reward"
                and config.kl.coef > 0,
                f"algorithm={algorithm.name} ignores the reward, and so would ignore a KL penalty "
                "in it. Set kl.placement=loss kl.estimator=k3, or kl.coef=0.",
            ),
            (
                not algorithm.uses_reward and teacher.coef == 0,
                f"algorithm={algorithm.name} learns from the teacher alone, so teacher.coef must "
                "be above 0.",
            ),
            (
                not algorithm.uses_reward and algorithm.resample_rounds > 0,
                f"algorithm={algorithm.name} ignores the reward, by which groups are resampled. "
                "Set algorithm.resample_rounds=0.",
            ),
        ]
    )


def check_ranges(config: Config) -> None:
    """Refuse a value that is outside its option's range or choices."""
    for key, option in OPTIONS.items():
        check_value(key, option, operator.attrgetter(key)(config))


def check_combinations(config: Config) -> None:
    """Refuse a config that lacks a model, data or reward, or whose keys contradict each other."""
    rollout = config.rollout
    reward = config.reward
    kl = config.kl
    is_choice_policy = config.model.kind == "choice"
    has_agent = bool(config.agent.function)
    if is_choice_policy:
        responses = config.env.count * config.env.steps
        factors = "env.count x env.steps"
    else:
        responses = rollout.prompts * rollout.samples
        factors = "rollout.prompts x rollout.samples"
    faults = [
        (
            not config.model.name,
            "No model: set model.name, or start from a recipe such as +recipe=quickstart.",
        ),
        (
            not (config.data.path or config.data.mixture or is_choice_policy),
            "No data: set data.path, or start from a recipe such as +recipe=quickstart.",
        ),
        (
            config.data.path == NO_ROWS and not (config.env.name and config.epochs is None),
            "A run without data needs an env.name that draws its tasks, and has no epochs. Set "
            "data.path, or env.name and run.steps.",
        ),
        (
            bool(config.data.path and config.data.mixture),
            "Set data.path or data.mixture, not both.",
        ),
        (
            config.stage == "rl"
            and config.algorithm.uses_reward
            and not (reward.is_set or config.is_interactive or is_choice_policy),
            "No reward: set one of reward.function, reward.model, reward.url and reward.terms.",
        ),
        (
            config.stage == "reward_model" and reward.is_set,
            "stage=reward_model learns from the data's pairs and samples nothing, so it has no "
            "use for a reward.",
        ),
        (
            config.update.minibatches > responses,
            f"update.minibatches={config.update.minibatches} is more than the {responses} "
            f"responses of a step ({factors}). Lower it, or sample more.",
        ),
        (
            max(reward.min_length, reward.overlong_buffer) > rollout.max_new_tokens,
            "reward.min_length and reward.overlong_buffer must not pass "
            f"rollout.max_new_tokens={rollout.max_new_tokens}.",
        ),
        (
            max(rollout.top_p, config.eval.top_p) > 1,
            "rollout.top_p and eval.top_p are probabilities, so they must be at most 1.",
        ),
        (
            rollout.is_truncated and config.vllm.is_used,
            "With rollout.top_p or rollout.top_k, training needs the tokens that each one was "
            "sampled among, and those are not read from vLLM. Leave them out, or use the "
            "built-in sampler. eval.top_p and eval.top_k do work on vLLM.",
        ),
        (
            "" in rollout.stop,
            "rollout.stop holds an empty string, which would end every response at once.",
        ),
        (
            config.eval.samples > 1 and config.eval.temperature == 0,
            "eval.samples above 1 would repeat one greedy response. Set eval.temperature above 0.",
        ),
        (
            config.algorithm.resample_rounds > 0 and rollout.samples < 2,
            f"algorithm={config.algorithm.name} resamples groups whose scores are all equal, and a "
            "group of one always is. Set rollout.samples to 2 or more.",
        ),
        (bool(config.env.name and config.env.tools), "Set env.name or env.tools, not both."),
        (bool(config.env.name and config.env.factory), "Set env.name or env.factory, not both."),
        (
            bool(config.env.factory) and (config.env.processes or reward.processes),
            "The instances of env.factory keep their state in this process, where tools and "
            "rewards must then run. Set env.processes=false and reward.processes=false.",
        ),
        (
            bool(config.env.factory and config.env.max_open),
            "Rewards read the instances of env.factory after the rollout, so all stay open and "
            "env.max_open cannot hold. Write the class as an env.name, with a close method.",
        ),
        (
            has_agent and bool(config.env.name or config.env.has_tools or config.env.processes),
            "An agent brings its own tools and environment, and runs in this process. Beside "
            "agent.function, leave env.name, env.factory, env.tools and env.processes unset.",
        ),
        (has_agent and config.stage != "rl", "agent.function applies to RL recipes only."),
        (
            config.stage != "rl" and bool(rollout.max_staleness or config.vllm.is_used),
            "rollout.max_staleness, vllm.urls and vllm.colocate apply to RL recipes only.",
        ),
        (
            rollout.carry_over and config.stage != "rl",
            "rollout.carry_over applies to RL recipes only.",
        ),
        (
            rollout.carry_over and bool(has_agent or config.env.name or config.env.has_tools),
            "An episode with an environment, tools or an agent cannot be put aside for a later "
            "step, since no checkpoint can hold their state. Set rollout.carry_over=false. "
            "rollout.max_staleness=1 also hides the wait for long episodes.",
        ),
        (
            config.vllm.colocate and bool(config.vllm.urls),
            "Set vllm.colocate or vllm.urls, not both.",
        ),
        (
            config.vllm.colocate and rollout.max_staleness > 0,
            "With vllm.colocate, sampling and training take turns on the GPU. Set "
            "rollout.max_staleness=0, or sample on servers with vllm.urls.",
        ),
        (
            config.run.deterministic and bool(rollout.max_staleness or config.vllm.is_used),
            "With rollout.max_staleness or vLLM, samples depend on timing, so no resume is exact. "
            "Set run.deterministic=false.",
        ),
        (
            not all(re.fullmatch(r"https?://[^@?#\s]+", url) for url in config.vllm.urls),
            "vllm.urls must be addresses such as http://127.0.0.1:8000. For a key, use "
            "vllm.key_variable.",
        ),
        (
            not re.fullmatch(r"https?://[^@?#\s]+", config.sandbox.url or "http://unused"),
            "sandbox.url must be an address such as http://127.0.0.1:8080, with no key in it.",
        ),
        (
            bool(config.sandbox.url) and config.sandbox.unconfined,
            "Set sandbox.url or sandbox.unconfined, not both.",
        ),
        (
            not re.fullmatch(_VARIABLE_NAME, config.vllm.key_variable or "unused"),
            "vllm.key_variable is the name of an environment variable, not the key itself.",
        ),
        (
            kl.is_exact and not is_choice_policy,
            f"kl.estimator={kl.estimator} sums over all choices, so it needs model.kind=choice. "
            "Set it to k1 or k3.",
        ),
    ]
    refuse_first(faults)
    check_kl(kl)
    check_kl_horizon(kl, responses)
    check_reward(reward, config.unresolved)
    check_model(config.model, config.parallel)
    if is_choice_policy:
        _check_choice_policy(config)
    _check_optimizer_and_servers(config)
    check_teacher(config)
    for section in ("mixture", "eval_sets"):
        data_entries(config.data, section)
    check_judges(config)


def check_kl(kl: KLConfig) -> None:
    """Refuse a KL penalty that would anchor nothing."""
    refuse_first(
        [
            (
                kl.placement == "loss" and kl.estimator == "k1" and kl.coef > 0,
                "kl.estimator=k1 has no gradient towards the reference, so in the loss it anchors "
                "nothing. Set kl.estimator=k3 (or k2, k3_plus, k3_ratio), or kl.placement=reward.",
            ),
            (
                kl.target is not None and kl.coef == 0,
                "kl.target scales kl.coef, which is 0. Give kl.coef a start above 0.",
            ),
        ]
    )


def check_kl_horizon(kl: KLConfig, responses: int) -> None:
    """Refuse a horizon that a step of so many responses would overshoot."""
    if kl.target is not None and kl.horizon is not None and responses >= 5 * kl.horizon:
        raise UserError(
            f"kl.horizon={kl.horizon} is so short that a step of {responses} responses could make "
            f"kl.coef negative. Set it to {responses} or more."
        )


def check_reward(reward: RewardConfig, unresolved: Collection[str] = ()) -> None:
    """Refuse keys of a reward that contradict each other."""
    refuse_first(
        [
            (
                bool(reward.terms and (reward.function or reward.model or reward.url)),
                "reward.terms replaces reward.function, reward.model and reward.url. Make that "
                "reward a term too.",
            ),
            (
                (reward.on_failure == "score") != (reward.failure_score is not None),
                "reward.on_failure=score and reward.failure_score go together. Set both or none.",
            ),
        ]
    )
    for name, (source, _) in reward_entries(reward).items():
        _check_source(source, f"reward.terms.{name}" if name else "reward", unresolved)


def check_judges(config: Config) -> None:
    """Refuse an entry of `eval.rewards` that could not judge, or whose metric has another use."""
    trained = reward_entries(config.reward)
    taken = {*trained, *config.data.eval_sets, *_EVALUATION_METRICS}
    trained_on = [
        {option: getattr(source, option) for option in vars(RewardSource())}
        for source, weight in trained.values()
        # Two functions that were passed as objects may have one name.
        if weight and config.stage == "rl" and not str(source.function).startswith("python:")
    ]
    for name, (source, weight) in judge_entries(config.eval).items():
        key = f"eval.rewards.{name}"
        _check_source(source, key, config.unresolved)
        refuse_first(
            [
                (
                    config.stage == "reward_model" or config.model.kind == "choice",
                    f"{key} judges a language model's responses, and this run samples none. "
                    "Leave it out.",
                ),
                (
                    name in taken
                    or name.endswith(("_stderr", "_prompts"))
                    or is_lower_better(name),
                    f"eval/{name} has another meaning already. Give {key} another name.",
                ),
                (source.pairwise and not source.judge, f"{key}.pairwise needs {key}.judge."),
                (
                    weight == 0 or (source.pairwise and weight != 1),
                    f"{key}.weight multiplies its scores. Set it to 1, or to -1 for a score of "
                    "which less is better.",
                ),
                (
                    any(vars(source) == each | {"pairwise": False} for each in trained_on),
                    f"{key} is the reward that the run trains on, so it cannot check that one. "
                    "Name another.",
                ),
            ]
        )


def check_model(model: ModelConfig, parallel: ParallelConfig) -> None:
    """Refuse options of an adapter or of quantisation that cannot be followed."""
    lora = model.lora
    refuse_first(
        [
            (
                not lora.rank and bool(lora.dora or lora.rslora or lora.modules_to_save),
                "model.lora.dora, rslora and modules_to_save need an adapter. Set model.lora.rank.",
            ),
            (
                not lora.rank and model.quantization is not None,
                "model.quantization freezes the model, so only an adapter can learn. Set "
                "model.lora.rank.",
            ),
            (
                model.quantization is not None and parallel.mode == "fsdp2",
                "model.quantization cannot be sharded. Set parallel.mode=ddp, or leave it out.",
            ),
        ]
    )


def _check_optimizer_and_servers(config: Config) -> None:
    lora = config.model.lora
    is_8_bit = config.optim.name == "adamw_8bit"
    refuse_first(
        [
            (
                bool(config.vllm.urls) and bool(lora.dora or lora.modules_to_save),
                "vLLM cannot serve an adapter with model.lora.dora or modules_to_save. Leave them "
                "out, or set 'vllm.urls=[]'.",
            ),
            (
                is_8_bit and config.parallel.mode == "fsdp2",
                "optim.name=adamw_8bit cannot update sharded weights. Set parallel.mode=ddp, or "
                "optim.name=adamw.",
            ),
        ]
    )
    if is_8_bit:
        require_package("bitsandbytes", "optim.name=adamw_8bit")


def _check_choice_policy(config: Config) -> None:
    has_labels = bool(config.data.path or config.data.mixture)
    kl = config.kl
    faults = [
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
            config.stage == "rl" and (kl.coef > 0 or kl.measure) and not kl.is_exact,
            "A choice policy's KL is exact. Name its direction with kl.estimator=reverse or "
            "forward, or set kl.coef=0.",
        ),
        (
            kl.coef > 0 and kl.placement != "loss",
            "The exact KL does not depend on the choice made, so it is no anchor in the reward. "
            "Set kl.placement=loss.",
        ),
        (
            config.algorithm.advantage.get("name") != "gae",
            "A choice policy needs ppo: its advantage must be gae.",
        ),
        (
            config.algorithm.advantage.get("critic_lam") is not None
            or config.algorithm.advantage.get("length_alpha") is not None,
            "A choice policy's GAE takes neither critic_lam nor length_alpha. Set them to null.",
        ),
        (min(config.model.hidden, default=1) < 1, "model.hidden must list widths of at least 1."),
    ]
    refuse_first(faults)
    defaults = Config()
    for key in tagged(Tag.LANGUAGE):
        read = operator.attrgetter(key)
        is_stored_default = (key, read(config)) == ("rollout.max_rows", 64)  # of earlier releases
        if read(config) != read(defaults) and not is_stored_default:
            raise UserError(f"{key} does not apply to model.kind=choice. Leave it out.")


def _check_source(source: RewardSource, key: str, unresolved: Collection[str]) -> None:
    """Check one reward. The values of the `unresolved` keys are never saved, and may be secret."""
    typed_kwargs = [name for name in source.kwargs if f"{key}.kwargs.{name}" not in unresolved]
    chosen = [name for name in (source.function, source.model, source.url) if name]
    address = re.fullmatch(r"https?://([^/?#\s]+)[^?#\s]*(\?\S*)?", source.url or "http://unused")
    refuse_first(
        [
            (
                len(chosen) != 1,
                f"Set exactly one of {key}.function, {key}.model and {key}.url.",
            ),
            (
                source.label is not None and not source.model,
                f"{key}.label applies to {key}.model only.",
            ),
            (
                (source.format != "auto" or source.truncate) and not source.model,
                f"{key}.format and {key}.truncate apply to {key}.model only.",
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
                and ("@" in address[1] or bool(_CREDENTIAL_PARAMETER.search(address[2] or ""))),
                f"{key}.url seems to hold a key, which would be saved with the config. Use "
                f"{key}.key_variable.",
            ),
            (
                any(
                    _CREDENTIAL_PARAMETER.search(f"{name}=")
                    for name in typed_kwargs
                    if "api" in name.lower()
                ),
                f"{key}.kwargs holds an API key, which would be saved with the config. Read it "
                f"from the environment, as in '${{oc.env:KEY}}'.",
            ),
            (
                not re.fullmatch(_VARIABLE_NAME, source.key_variable or "unused"),
                f"{key}.key_variable is the name of an environment variable, not the key itself.",
            ),
        ]
    )
