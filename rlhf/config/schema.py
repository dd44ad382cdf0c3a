"""Every option of a run, with its default, range and meaning. docs/configuration.md is written from this file."""

import copy
from dataclasses import dataclass, field
from typing import Any


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    metadata = {
        "meaning": meaning,
        "least": least,
        "above": above,
        "below": below,
        "choices": choices,
    }
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = option(None, "The run folder; null makes a new one under `runs/`")
    seed: int = option(0, "Names every random stream", least=0)
    steps: int = option(100, "Rollouts, or supervised batches, to train on", least=0)
    max_responses: int | None = option(
        None, "Also stop once this many responses have been sampled", least=1
    )
    resume: str = option("auto", "`auto`, `never`, or a checkpoint's folder")
    dry: bool = option(False, "Check the config, data and reward, describe the run, and stop")
    tensorboard: bool = option(False, "Also log the metrics to `tensorboard/` in the run folder")


@dataclass(frozen=True)
class LoraConfig:
    rank: int = option(0, "0 trains all weights", least=0)
    alpha: float | None = option(
        None, "The adapter is scaled by alpha / rank; null means twice the rank", above=0
    )
    targets: Any = option(
        "all-linear", "`all-linear`, or a list of layer names such as `[q_proj,v_proj]`"
    )


@dataclass(frozen=True)
class ModelConfig:
    name: str = option(
        "", "Hub id or folder of a causal language model, or of a PEFT adapter for one"
    )
    kind: str = option(
        "language",
        "For `choice`, `name` is an encoder or `builtin:mlp`",
        choices=("language", "choice"),
    )
    hidden: list[int] = option([64, 64], "The layer widths of `builtin:mlp`")
    lora: LoraConfig = field(default_factory=LoraConfig)
    precision: str = option(
        "auto",
        "Of matrix products; `auto` is bf16 on a GPU that has it",
        choices=("auto", "fp32", "bf16"),
    )
    activation_checkpointing: bool = option(
        False, "Recompute each layer in the backward pass, to save memory"
    )
    attention: str = option(
        "sdpa",
        "How packed rows attend; `flex` uses one block-sparse kernel (CUDA)",
        choices=("sdpa", "flex"),
    )
    trust_remote_code: bool = option(False, "Let checkpoints run their own Python code")


@dataclass(frozen=True)
class CriticConfig:
    kind: str = option(
        "shared",
        "A head on the policy's trunk, or a model of its own",
        choices=("shared", "separate"),
    )
    name: str | None = option(
        None, "A separate critic's start: a language or reward model; null means `model.name`"
    )
    lr: float | None = option(
        None, "null means 1e-3 for a shared head and 1e-5 for a separate model", least=0
    )
    warmup_steps: int = option(0, "Steps at the start in which only the critic learns", least=0)
    train_trunk: bool = option(False, "Let a shared head's loss reach the policy's weights")
    coef: float = option(1.0, "Weight of the value loss", least=0)
    clip: float | None = option(
        0.5, "How far a value may move from its old one; null for no limit", above=0
    )
    huber_delta: float | None = option(
        None, "Use Huber's loss with this threshold; null is squared error", above=0
    )


@dataclass(frozen=True)
class DataConfig:
    path: str = option("", "Hub id, file, folder of splits, or `builtin:NAME`")
    subset: str | None = option(None, "The configuration of a hub data set")
    split: str | None = option(None, "The split to train on; null means `train`")
    mixture: dict[str, Any] = option(
        {}, "In place of `path`: by name, a `path`, a `weight` and keys of its own"
    )
    eval_split: str | None = option(None, "null takes the validation or else the test split")
    eval_sets: dict[str, Any] = option(
        {}, "Further evaluation sets: by name, a path, or `path` and keys of its own"
    )
    eval_path: str | None = option(None, "null takes a split of `path`, else holds rows out")
    prompt_column: str = option("prompt", "Holds text, or a list of chat messages")
    answer_column: str | None = option(None, "Reaches the reward as `answer`, and a number as text")
    completion_column: str = option("completion", "What SFT learns to write")
    chosen_column: str = option("chosen", "The preferred response, or the whole preferred exchange")
    rejected_column: str = option("rejected", "The other one")
    template: str | None = option(None, "Text around the prompt, which stands in it as `{prompt}`")
    system_prompt: str | None = option(None, "A system message before each prompt that has none")
    chat: bool | None = option(None, "Apply the chat template; null does so when the model has one")
    chat_template_kwargs: dict[str, Any] = option(
        {}, "Options of the chat template, such as `enable_thinking`"
    )
    max_prompt_tokens: int | None = option(
        None, "Longer prompts are dropped; null is what the context leaves", least=1
    )


@dataclass(frozen=True)
class RewardSource:
    function: str | None = option(None, "`FILE.py:NAME`, `package.module:NAME` or `builtin:NAME`")
    kwargs: dict[str, Any] = option(
        {}, "Further arguments of the function, or fields of a judge's request"
    )
    model: str | None = option(None, "Hub id or folder of a sequence classifier")
    label: str | None = option(
        None, "Score this label's probability (name or index); null scores the single logit"
    )
    url: str | None = option(
        None, "A reward server in OpenRLHF's protocol, or a judge's base address"
    )
    batch_size: int = option(1, "Responses in one request to a reward server", least=1)
    judge: str | None = option(
        None, "The model to ask at `url`, which is then an OpenAI-compatible endpoint"
    )
    rubric: str | None = option(
        None, "What the judge is to rate; it may name columns, as in `{answer}`"
    )
    key_variable: str | None = option(
        None, "The name of the environment variable that holds the key for `url`"
    )


@dataclass(frozen=True)
class RewardConfig(RewardSource):
    terms: dict[str, Any] = option(
        {}, "A weighted sum: by name, a `weight` and any of the keys above"
    )
    timeout_seconds: float = option(180.0, "The time limit of one call", above=0)
    retries: int = option(2, "Further tries of a call that fails", least=0)
    concurrency: int = option(
        16, "Requests, or calls of an async verl function, at once on each rank", least=1
    )
    threads: bool = option(False, "Call a plain verl function that many at once too, in threads")
    on_failure: str = option("stop", "After the last try", choices=("stop", "skip", "score"))
    failure_score: float | None = option(None, "What a failed term scores under `on_failure=score`")
    normalize: bool = option(False, "Standardise scores by the mean and deviation of all so far")
    clip: float | None = option(None, "Then bound them by plus and minus this", above=0)
    unfinished_score: float | None = option(
        None, "Replaces the score of a response that was cut off"
    )
    unfinished_penalty: float = option(
        0.0, "Subtracted from the score of a response that was cut off", least=0
    )
    mask_unfinished: bool = option(False, "Leave responses that were cut off out of the loss")
    min_length: int = option(
        0, "A shorter response scores `unfinished_score`, or -1 if that is null", least=0
    )
    overlong_buffer: int = option(
        0, "A penalty grows over this many tokens before the length limit", least=0
    )
    overlong_factor: float = option(1.0, "That penalty at the limit", least=0)

    @property
    def is_set(self) -> bool:
        return bool(self.function or self.model or self.url or self.terms)


@dataclass(frozen=True)
class AlgorithmConfig:
    name: str = option("ppo", "Set by `algorithm=NAME`")
    advantage: dict[str, Any] = option(
        {}, "`name` (built in, or `FILE.py:CLASS`) and that part's options"
    )
    loss: dict[str, Any] = option({}, "Likewise")
    aggregation: str = option(
        "token_mean",
        "How token losses are weighted",
        choices=(
            "token_mean",
            "seq_mean_token_mean",
            "seq_mean_token_sum",
            "seq_mean_token_sum_norm",
            "masked_mean_ratio",
        ),
    )
    entropy_coef: float = option(0.0, "Weight of the entropy bonus", least=0)
    correction: str = option(
        "auto",
        "For stale or served samples; `auto` is decoupled unless the loss needs none",
        choices=("auto", "decoupled", "none"),
    )
    correction_cap: float = option(2.0, "The largest importance weight of that correction", least=1)
    resample_rounds: int = option(
        0, "Replace groups of equal scores, in at most this many rounds; 0 is off", least=0
    )


@dataclass(frozen=True)
class KLConfig:
    coef: float = option(0.001, "Weight of the KL to the reference; 0 is off", least=0)
    placement: str = option("reward", "Where the term goes", choices=("reward", "loss"))
    estimator: str = option(
        "k1",
        "k1 is for the reward only. The last two are exact, for a choice policy",
        choices=("k1", "k2", "k3", "k3_plus", "k3_ratio", "reverse", "forward"),
    )
    target: float | None = option(None, "Nats a response; makes the coefficient adaptive", above=0)
    horizon: int = option(
        10000, "The coefficient changes by at most 20% in this many responses", least=1
    )
    measure: bool = option(
        False, "Load the reference to log `kl/ref` even when nothing else needs it"
    )


@dataclass(frozen=True)
class RolloutConfig:
    prompts: int = option(32, "Prompts a step, over all ranks", least=1)
    samples: int = option(1, "Responses a prompt", least=1)
    max_new_tokens: int = option(
        256, "The longest response, or all that follows a conversation's prompt", least=1
    )
    temperature: float = option(1.0, "Of sampling and of every log-probability", above=0)
    stop: list[str] = option([], "Strings that end a response, as the EOS tokens do")
    max_rows: int = option(
        64, "Responses in flight on each rank; bounds the cache's memory", least=1
    )
    compile: bool = option(
        False, "Decode at a static shape through `torch.compile`, with CUDA graphs on a GPU"
    )
    max_staleness: int = option(
        0, "Sample and score up to this many steps ahead of training", least=0
    )


@dataclass(frozen=True)
class VllmConfig:
    urls: list[str] = option([], "Sample on these servers, in place of the built-in sampler")
    folder: str | None = option(
        None, "Where weights are put for the servers to read; null is the run folder"
    )
    key_variable: str | None = option(
        None, "The name of the environment variable that holds their API key"
    )
    timeout_seconds: float = option(600.0, "The time limit of one request", above=0)
    retries: int = option(
        10, "Further tries, after pauses that double from 0.5 to 30 seconds", least=0
    )
    tolerance: float | None = option(
        None, "Nats by which a server may differ; null goes by its precision", above=0
    )


@dataclass(frozen=True)
class EnvConfig:
    name: str | None = option(
        None, "`FILE.py:CLASS`, `builtin:NAME`, or for a choice policy a Gymnasium id"
    )
    kwargs: dict[str, Any] = option({}, "The arguments that it is made with")
    tools: list[str] = option(
        [], "In place of `name`: functions to call, `FILE.py:NAME` or `builtin:calculator`"
    )
    max_turns: int | None = option(
        None, "null is 8 in a conversation; else the registered limit, or 1000", least=1
    )
    max_turn_tokens: int | None = option(
        None, "A longer reply is cut there, and passed on", least=1
    )
    timeout_seconds: float = option(
        60.0, "The time limit of a tool, or of a conversation's `reset` or `step`", above=0
    )
    count: int = option(8, "Environments side by side for a choice policy, over all ranks", least=1)
    steps: int = option(128, "Steps of each of them in a rollout", least=1)


@dataclass(frozen=True)
class UpdateConfig:
    epochs: int = option(1, "Passes over each rollout", least=1)
    minibatches: int = option(1, "Optimiser steps a pass", least=1)
    microbatch_tokens: int = option(
        1024, "Tokens a forward pass; bounds memory, never changes the result", least=1
    )
    target_kl: float | None = option(
        None, "End a step's updates when `policy/approx_kl` passes 1.5 times this", above=0
    )
    max_skipped: int = option(
        3, "Stop the run after this many non-finite gradients in a row", least=1
    )


@dataclass(frozen=True)
class SupervisedConfig:
    batch_size: int = option(32, "Demonstrations or pairs a step, over all ranks", least=1)
    epochs: float | None = option(
        None, "Set `run.steps` to this many passes over the data", above=0
    )
    start_epochs: float = option(
        0.0, "Passes over the labels that a choice policy makes before PPO", least=0
    )
    start_lr: float = option(1e-4, "Their learning rate, which decays linearly", least=0)
    max_tokens: int | None = option(
        None, "Longer examples are dropped; null is the model's context", least=1
    )
    margin: float = option(0.0, "Added to each pair's own `margin` column", least=0)
    centering: float = option(
        0.01, "Weight of the term that holds a reward model's scores around 0", least=0
    )
    beta: float = option(0.1, "DPO's anchor to the reference", above=0)


@dataclass(frozen=True)
class OptimConfig:
    lr: float = option(1e-6, "The policy's learning rate (AdamW)", least=0)
    schedule: str = option(
        "constant", "Decay towards 0 at `run.steps`", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = option(0, "Steps over which the rates rise", least=0)
    beta1: float = option(0.9, "Adam's first moment", least=0, below=1)
    beta2: float = option(0.999, "Adam's second moment", least=0, below=1)
    eps: float = option(1e-8, "Adam's epsilon", above=0)
    weight_decay: float = option(0.0, "Decoupled weight decay", least=0)
    max_grad_norm: float | None = option(
        1.0, "Clips the policy's and the critic's gradient, each alone", above=0
    )


@dataclass(frozen=True)
class EvalConfig:
    every: int = option(
        10, "Steps between evaluations, which also run first and last; 0 is off", least=0
    )
    limit: int | None = option(
        None,
        "Evaluate on the first this many prompts; a choice policy plays this many episodes, or 100",
        least=1,
    )
    temperature: float = option(0.0, "0 is greedy", least=0)
    samples: int = option(1, "Responses a prompt; above 1, pass@k is reported", least=1)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = option(
        50, "Steps between checkpoints, which are also saved on any orderly stop; 0 is off", least=0
    )
    keep: int = option(2, "The newest checkpoints to keep", least=1)
    best: str | None = option(
        "eval/reward", "Also keep the checkpoint at which this metric was highest, or a loss lowest"
    )


@dataclass(frozen=True)
class ParallelConfig:
    mode: str = option(
        "auto", "`auto` is DDP unless the launcher asks for FSDP2", choices=("auto", "ddp", "fsdp2")
    )
    offload: bool = option(
        False, "Hold the reference and reward model in host memory between their passes"
    )
    timeout_seconds: int = option(3600, "How long a rank waits for the others", least=1)


@dataclass(frozen=True)
class WandbConfig:
    mode: str = option(
        "auto", "`auto` is online when logged in", choices=("auto", "online", "offline", "disabled")
    )
    project: str = option("rlhf", "The W&B project")
    entity: str | None = option(None, "The W&B team or user")
    upload_model: bool = option(False, "Log `final/` as an artifact")


@dataclass(frozen=True)
class Config:
    hardware: str = option(
        "auto", "The device, and the recipe's preset for it", choices=("auto", "cpu", "gpu")
    )
    stage: str = option(
        "rl", "What the recipe trains", choices=("rl", "sft", "reward_model", "dpo")
    )
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    kl: KLConfig = field(default_factory=KLConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    vllm: VllmConfig = field(default_factory=VllmConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    update: UpdateConfig = field(default_factory=UpdateConfig)
    supervised: SupervisedConfig = field(default_factory=SupervisedConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
