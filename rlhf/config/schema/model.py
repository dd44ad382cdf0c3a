"""The options of the models: the policy, its critic and its teacher."""

from dataclasses import dataclass
from typing import Any

from rlhf.config.schema.option import Tag, option, options


@dataclass(frozen=True)
class LoraConfig:
    """The LoRA adapter that is trained in place of the model's own weights."""

    rank: int = option(
        0,
        "The rank of the LoRA adapter. With 0 there is no adapter, and all weights are trained.",
        least=0,
    )
    alpha: float | None = option(
        None,
        "The adapter's output is scaled by alpha / rank. Null sets alpha to twice the rank.",
        above=0,
    )
    targets: Any = option(
        "all-linear",
        "The layers of the language model that get an adapter: `all-linear`, which includes "
        "experts, or a list of names or paths such as `[q_proj,v_proj]`.",
    )
    dora: bool = option(
        False, "If true, the adapter also learns the length of each row of a weight (DoRA)."
    )
    rslora: bool = option(
        False, "If true, the adapter's output is scaled by alpha / sqrt(rank) instead (rsLoRA)."
    )
    modules_to_save: list[str] = option(
        [],
        "Modules that are trained in full and saved with the adapter, such as "
        "`[embed_tokens,lm_head]`. A tied head and embedding stay tied.",
    )


@dataclass(frozen=True)
class ModelConfig:
    """The policy: the model that is trained, and how it computes."""

    name: str = option(
        "",
        "The hub id or folder of a causal language model or of a PEFT adapter for one, or a "
        "checkpoint of a run.",
        tags=Tag.INCIDENTAL | Tag.RECORDED | Tag.PATH,
    )
    revision: str | None = option(
        None,
        "The branch, tag or commit of `model.name` on the hub. Null means its main branch.",
        tags=Tag.LANGUAGE | Tag.RECORDED,
    )
    tokenizer: str | None = option(
        None,
        "The hub id or folder of the tokenizer. Null means the one beside `model.name`.",
        tags=Tag.LANGUAGE,
    )
    kind: str = option(
        "language",
        "A `language` policy writes text. A `choice` policy picks among listed actions, and its "
        "`model.name` is an encoder or `builtin:mlp`.",
        choices=("language", "choice"),
        tags=Tag.FIXED | Tag.RECORDED,
    )
    hidden: list[int] = option(
        [64, 64], "The widths of the hidden layers when `model.name` is `builtin:mlp`."
    )
    lora: LoraConfig = options(LoraConfig, tags=Tag.FIXED | Tag.LANGUAGE)  # noqa: RUF009
    quantization: str | None = option(
        None,
        "With `nf4`, the frozen linear layers beneath the adapter are stored in 4 bits (QLoRA). "
        "It needs the `quantization` extra.",
        choices=("nf4",),
        tags=Tag.FIXED | Tag.LANGUAGE,
    )
    precision: str = option(
        "auto",
        "The precision of matrix products. `auto` is bf16 on a GPU that supports it, fp16 with "
        "loss scaling on any other GPU, and fp32 on a CPU.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    activation_checkpointing: bool = option(
        False,
        "If true, each layer is recomputed in the backward pass, which saves memory and costs "
        "time.",
        tags=Tag.LANGUAGE,
    )
    processor_kwargs: dict[str, Any] = option(
        {},
        "Settings of a vision-language model's processor, such as the `size` of an image. They "
        "are exported with it.",
        tags=Tag.FIXED | Tag.RECORDED,
    )
    trust_remote_code: bool = option(
        False, "If true, a checkpoint may run the Python code that it ships with."
    )


@dataclass(frozen=True)
class CriticConfig:
    """The value model, for algorithms whose advantage needs one."""

    kind: str = option(
        "shared",
        "A `shared` critic reads the policy's hidden states. A `separate` critic is a model of its "
        "own.",
        choices=("shared", "separate"),
        tags=Tag.FIXED | Tag.LANGUAGE,
    )
    fit: str = option(
        "auto",
        "`ridge` solves a shared critic for real returns, with nothing to tune. `gradient` trains "
        "a head with the optimiser. `auto` is `ridge` unless another key needs `gradient`: any of "
        "this section but `critic.warmup_steps`.",
        choices=("auto", "ridge", "gradient"),
        tags=Tag.FIXED,
    )
    name: str | None = option(
        None,
        "The language or reward model that a separate critic starts from. Null means `model.name`.",
        tags=Tag.INCIDENTAL | Tag.LANGUAGE | Tag.PATH,
    )
    head: str | None = option(
        None,
        "The critic's head, as `FILE.py:CLASS`: a module that is made from the hidden size, and "
        "turns each hidden state into a value. Null means the built-in one.",
        tags=Tag.FIXED | Tag.LANGUAGE,
    )
    lr: float | None = option(
        None,
        "The learning rate of `critic.fit=gradient`. Null means 1e-3 for a shared head and 1e-5 "
        "for a separate model.",
        least=0,
    )
    warmup_steps: int = option(
        0, "For this many steps at the start, only the critic learns.", least=0
    )
    train_trunk: bool = option(
        False, "If true, the loss of a shared value head also updates the policy's weights."
    )
    coef: float = option(1.0, "The weight of the value loss.", least=0)
    clip: float | None = option(
        0.5,
        "The value loss is clipped when a value moves further than this from its old one. Null "
        "turns clipping off.",
        above=0,
    )
    huber_delta: float | None = option(
        None,
        "The value loss is Huber's loss with this threshold. Null means squared error.",
        above=0,
    )

    @property
    def gradient_keys(self) -> list[str]:
        """The keys that are set, and that only a critic with a gradient can obey."""
        names = ("kind", "name", "head", "lr", "train_trunk", "coef", "clip", "huber_delta")
        changed = [name for name in names if getattr(self, name) != getattr(CriticConfig, name)]
        changed += ["fit=gradient"] * (self.fit == "gradient")
        return [f"critic.{name}" for name in changed]


@dataclass(frozen=True)
class TeacherConfig:
    """The frozen model that the policy learns to imitate on its own responses."""

    name: str | None = option(
        None,
        "The hub id or folder of the teacher or of a PEFT adapter, or a checkpoint of a run. With "
        "`teacher.url`, it is the name that the server lists. Null means no teacher.",
        tags=Tag.INCIDENTAL | Tag.PATH,
    )
    form: str = option(
        "sampled",
        "With `sampled`, the teacher scores each sampled token, which changes its advantage. With "
        "`full`, a divergence over the whole vocabulary is added to the loss.",
        choices=("sampled", "full"),
    )
    coef: float = option(1.0, "The weight of the divergence from the teacher.", least=0)
    beta: float = option(
        1.0,
        "The divergence of `teacher.form=full`: 1 is the reverse KL, 0 the forward KL, and a value "
        "between them the generalised Jensen-Shannon divergence.",
        least=0,
    )
    quantization: str | None = option(
        None,
        "With `nf4`, the teacher's linear layers are stored in 4 bits. It needs the "
        "`quantization` extra.",
        choices=("nf4",),
    )
    url: str | None = option(
        None, "The address of a vLLM server that serves the teacher. Null loads it on the ranks."
    )
    key_variable: str | None = option(
        None, "The name of the environment variable that holds the API key for `teacher.url`."
    )
