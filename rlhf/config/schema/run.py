"""The options of the run itself: its folder, evaluation, checkpoints, ranks and tracking."""

from dataclasses import dataclass
from typing import Any

from rlhf.config.schema.option import EVERY_RUN, SUPERVISED, Tag, option


@dataclass(frozen=True)
class RunConfig:
    """Where the run is stored, how long it lasts, and what it resumes from."""

    dir: str | None = option(
        None,
        "The folder that holds the run's logs, checkpoints and model. Null makes a new one under "
        "`runs/`.",
        tags=Tag.INCIDENTAL | Tag.PATH,
    )
    seed: int = option(
        0, "The seed from which every random stream of the run is derived.", least=0, tags=Tag.FIXED
    )
    steps: int = option(
        100,
        "The number of steps to train for. A step is one rollout, or one supervised batch.",
        least=0,
        tags=Tag.ENDING | Tag.ROWS,
    )
    epochs: float | None = option(
        None,
        "The number of passes over the training data, from which `run.steps` is computed. Null "
        "leaves `run.steps` as it is.",
        above=0,
        tags=Tag.ENDING,
        read_by=(*SUPERVISED, "rl"),
    )
    max_seconds: float | None = option(
        None,
        "The run ends as a finished one after the step in which this command has trained for "
        "this long. Null sets no limit.",
        above=0,
        tags=Tag.INCIDENTAL,
    )
    max_responses: int | None = option(
        None,
        "The run stops early once it has sampled this many responses. Null sets no limit.",
        least=1,
        tags=Tag.ENDING,
        read_by=("rl", "choice"),
    )
    resume: str = option(
        "auto",
        "`auto` continues from the run folder's newest checkpoint, `never` refuses a folder that "
        "holds a run, and a checkpoint's folder continues from there.",
        tags=Tag.INCIDENTAL | Tag.PATH,
    )
    deterministic: bool = option(
        False,
        "If true, a GPU uses only kernels that repeat bit for bit, so that a resume is exact there "
        "as it is on a CPU. Some of them are slower.",
        tags=Tag.INCIDENTAL,
    )
    dry: bool = option(
        False,
        "If true, the command checks the config, data and reward, describes the run, and trains "
        "nothing.",
    )
    callbacks: list[str] = option(
        [], "Functions or classes to call after each step, each as `FILE.py:NAME`.", tags=Tag.ENDING
    )
    tensorboard: bool = option(
        False,
        "If true, the metrics are also logged to `tensorboard/` in the run folder.",
        tags=Tag.INCIDENTAL,
    )


@dataclass(frozen=True)
class EvalConfig:
    """When and how the policy is evaluated on held-out prompts."""

    every: int = option(
        10,
        "The number of steps between evaluations, which also run before the first step and after "
        "the last. 0 turns evaluation off.",
        least=0,
        tags=Tag.ROWS,
        read_by=EVERY_RUN,
    )
    patience: int | None = option(
        None,
        "The run ends early after this many evaluations in a row bring no better value of "
        "`checkpoint.best`. Null never ends it early.",
        least=1,
        tags=Tag.ENDING,
        read_by=EVERY_RUN,
    )
    limit: int | None = option(
        None,
        "Evaluation uses only the first this many prompts, or all if null. A choice policy plays "
        "this many episodes, or 100 if null.",
        least=1,
        tags=Tag.EVALUATION,
        read_by=EVERY_RUN,
    )
    temperature: float = option(
        0.0,
        "The sampling temperature of evaluation. 0 decodes greedily.",
        least=0,
        tags=Tag.EVALUATION | Tag.RECORDED,
    )
    top_p: float = option(
        1.0,
        "Evaluation samples among the likeliest tokens whose probabilities add up to this.",
        above=0,
        tags=Tag.EVALUATION | Tag.LANGUAGE | Tag.RECORDED,
    )
    top_k: int | None = option(
        None,
        "Evaluation samples among this many likeliest tokens. Null sets no limit.",
        least=1,
        tags=Tag.EVALUATION | Tag.LANGUAGE | Tag.RECORDED,
    )
    max_new_tokens: int | None = option(
        None,
        "The most tokens in an evaluated response. Null means `rollout.max_new_tokens`.",
        least=1,
        tags=Tag.EVALUATION | Tag.ENCODING | Tag.LANGUAGE | Tag.RECORDED,
    )
    samples: int = option(
        1,
        "The number of responses evaluated for each prompt. Above 1, pass@k is reported.",
        least=1,
        tags=Tag.EVALUATION | Tag.LANGUAGE,
    )
    rewards: dict[str, Any] = option(
        {},
        "Named judges that only evaluation calls, each logged as `eval/NAME`. Each has the keys of "
        "a term of `reward.terms`. A `judge` with `pairwise` gives a win rate against step 0.",
        tags=Tag.EVALUATION,
    )


def is_lower_better(metric: str) -> bool:
    """Return whether the best value of a metric is its lowest."""
    return metric.endswith(("loss", "teacher_kl", "teacher/kl", "calibration_error"))


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, and which are kept."""

    every: int = option(
        50,
        "The number of steps between checkpoints, which are also saved on any orderly stop. 0 "
        "turns checkpoints off.",
        least=0,
        tags=Tag.INCIDENTAL,
    )
    keep: int = option(2, "The number of newest checkpoints to keep.", least=1, tags=Tag.INCIDENTAL)
    best: str | None = option(
        "auto",
        "The checkpoint at which this metric was highest (or lowest, for a loss, a calibration "
        "error or `teacher_kl`) is kept too. `auto` is `eval/reward` if the run has a reward, and "
        "otherwise `eval/loss` in SFT, and `eval/accuracy` in DPO and for a reward model. Null "
        "keeps no best one.",
        tags=Tag.EVALUATION | Tag.PUBLIC,
    )
    background: bool | None = option(
        None,
        "If true, training goes on while a checkpoint is written from a copy in host memory. Null "
        "means true on a GPU.",
        tags=Tag.INCIDENTAL,
    )


@dataclass(frozen=True)
class ParallelConfig:
    """How the work is spread over several ranks."""

    mode: str = option(
        "auto",
        "How the ranks share the model. `auto` is DDP unless the launcher asks for FSDP2.",
        choices=("auto", "ddp", "fsdp2"),
    )
    shard_ranks: int | None = option(
        None,
        "With FSDP2, how many ranks share one copy of each model, such as the ranks of a node. "
        "The copies then exchange only gradients. Null means all the ranks.",
        least=1,
    )
    context: int = option(
        1,
        "How many ranks share each pack of tokens, for sequences that are too long for one rank. "
        "It must divide the number of ranks, and the model's attention heads.",
        least=1,
        tags=Tag.LANGUAGE,
    )
    offload: bool = option(
        False,
        "If true, the reference and reward models wait in host memory between their forward "
        "passes.",
    )
    offload_activations: bool = option(
        False,
        "If true, each layer is recomputed as with `model.activation_checkpointing`, and its input "
        "waits for that in host memory.",
        tags=Tag.LANGUAGE,
    )
    timeout_seconds: int = option(
        3600, "How long a rank waits for the other ranks before the run fails.", least=1
    )


@dataclass(frozen=True)
class PlanConfig:
    """The hardware that a dry run plans for, in place of the machine at hand."""

    ranks: int | None = option(
        None,
        "With `run.dry`, the number of GPUs to plan for, from the models' configs alone. Null "
        "means 1 if `plan.memory_gb` is set.",
        least=1,
    )
    memory_gb: float | None = option(
        None,
        "With `run.dry`, the memory of each GPU to plan for, in GB. Null means 80 if `plan.ranks` "
        "is set.",
        above=0,
    )

    @property
    def is_set(self) -> bool:
        """Whether other hardware than this machine's is named."""
        return self.ranks is not None or self.memory_gb is not None


@dataclass(frozen=True)
class WandbConfig:
    """Logging to Weights & Biases."""

    mode: str = option(
        "auto",
        "How the run is logged to W&B. `auto` follows wandb's own settings, and is online when "
        "you are logged in.",
        choices=("auto", "online", "offline", "disabled"),
    )
    project: str | None = option(
        None,
        "The W&B project that the run is logged to. Null means `WANDB_PROJECT`, or else `rlhf`.",
        tags=Tag.PUBLIC,
    )
    entity: str | None = option(
        None,
        "The W&B team or user that owns the project. Null means your default one.",
        tags=Tag.PUBLIC,
    )
    name: str | None = option(
        None, "The run's name in W&B. Null means `WANDB_NAME`, or else the run folder's name."
    )
    group: str | None = option(None, "The W&B group of the run, such as one for several seeds.")
    tags: list[str] = option([], "The run's tags in W&B.")
    notes: str | None = option(None, "A description of the run, which W&B shows beside it.")
    samples: bool = option(
        False, "If true, prompts and responses are sent to W&B too. Otherwise they stay local."
    )
    upload_model: bool = option(False, "If true, `final/` is uploaded to W&B as an artifact.")
