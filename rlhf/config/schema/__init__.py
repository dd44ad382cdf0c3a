"""Every option of a run, with its default, range and meaning.

The table in docs/configuration.md is written from these classes.
"""
# ruff: noqa: RUF009

from dataclasses import dataclass, field
from typing import Any

from rlhf.config.schema.data import DataConfig
from rlhf.config.schema.model import CriticConfig, LoraConfig, ModelConfig, TeacherConfig
from rlhf.config.schema.option import SUPERVISED, Tag, option, options
from rlhf.config.schema.reward import RewardConfig, RewardSource, SandboxConfig
from rlhf.config.schema.rollout import AgentConfig, EnvConfig, RolloutConfig, VllmConfig
from rlhf.config.schema.run import (
    CheckpointConfig,
    EvalConfig,
    ParallelConfig,
    PlanConfig,
    RunConfig,
    WandbConfig,
)
from rlhf.config.schema.training import (
    AlgorithmConfig,
    KLConfig,
    OptimConfig,
    SupervisedConfig,
    UpdateConfig,
)

__all__ = [
    "AgentConfig",
    "AlgorithmConfig",
    "CheckpointConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "EnvConfig",
    "EvalConfig",
    "KLConfig",
    "LoraConfig",
    "ModelConfig",
    "OptimConfig",
    "ParallelConfig",
    "PlanConfig",
    "RewardConfig",
    "RewardSource",
    "RolloutConfig",
    "RunConfig",
    "SandboxConfig",
    "SupervisedConfig",
    "TeacherConfig",
    "UpdateConfig",
    "VllmConfig",
    "WandbConfig",
]


@dataclass(frozen=True)
class Config:
    """Every option of a run. A part of the program is given only its own section."""

    hardware: str = option(
        "auto",
        "The device to train on, which also picks the recipe's preset. `auto` is `gpu` if the "
        "machine has an NVIDIA card, and it is an error if torch cannot use that card.",
        choices=("auto", "cpu", "gpu"),
        tags=Tag.INCIDENTAL,
    )
    stage: str = option(
        "rl",
        "What is trained: a policy by RL, by SFT or by DPO, or a reward model.",
        choices=("rl", "sft", "reward_model", "dpo"),
        tags=Tag.FIXED | Tag.ENCODING | Tag.RECORDED,
    )
    run: RunConfig = options(RunConfig)
    model: ModelConfig = options(ModelConfig, tags=Tag.ENCODING)
    critic: CriticConfig = options(CriticConfig, read_by=("rl", "choice"))
    teacher: TeacherConfig = options(
        TeacherConfig, tags=Tag.ENCODING | Tag.LANGUAGE, read_by=("rl",)
    )
    data: DataConfig = options(DataConfig, tags=Tag.ROWS | Tag.ENCODING)
    reward: RewardConfig = options(RewardConfig, tags=Tag.LANGUAGE, read_by=("rl", "sampling"))
    algorithm: AlgorithmConfig = options(AlgorithmConfig, read_by=("rl", "choice"))
    kl: KLConfig = options(KLConfig, read_by=("rl", "choice"))
    rollout: RolloutConfig = options(RolloutConfig, read_by=("rl", "choice"))
    vllm: VllmConfig = options(VllmConfig, tags=Tag.INCIDENTAL | Tag.LANGUAGE, read_by=("rl",))
    env: EnvConfig = options(EnvConfig, tags=Tag.ENCODING, read_by=("rl", "choice", "sampling"))
    sandbox: SandboxConfig = options(SandboxConfig, tags=Tag.REWARD)
    agent: AgentConfig = options(AgentConfig, tags=Tag.LANGUAGE)
    update: UpdateConfig = options(UpdateConfig, read_by=("rl", "choice"))
    supervised: SupervisedConfig = options(SupervisedConfig, read_by=SUPERVISED)
    optim: OptimConfig = options(OptimConfig)
    eval: EvalConfig = options(EvalConfig, read_by=("rl", "choice", "sampling"))
    checkpoint: CheckpointConfig = options(CheckpointConfig)
    parallel: ParallelConfig = options(ParallelConfig, tags=Tag.INCIDENTAL)
    plan: PlanConfig = options(PlanConfig)
    wandb: WandbConfig = options(WandbConfig, tags=Tag.INCIDENTAL)

    # This is no option. For each dotted key whose value came from the environment, it holds the
    # text that the user wrote, which `rlhf.config.secrets` stores in place of the value.
    unresolved: dict[str, Any] = field(
        default_factory=dict, compare=False, metadata={"omegaconf_ignore": True}
    )
    # Nor is this. It lists the keys that the user has set, not our defaults or recipes.
    given: list[str] = field(
        default_factory=list, compare=False, metadata={"omegaconf_ignore": True}
    )

    @property
    def epochs(self) -> float | None:
        """The passes over the data that decide the run's length, or None if `run.steps` does."""
        if self.run.epochs is None and self.stage != "rl":
            return self.supervised.epochs
        return self.run.epochs

    @property
    def scores_responses(self) -> bool:
        """Whether it has a reward or a held-out judge, so that a supervised stage samples too."""
        return self.reward.is_set or bool(self.eval.rewards)

    @property
    def is_interactive(self) -> bool:
        """Whether code of the user's sets each episode its task, and may pay for it."""
        return bool(self.env.name or self.env.factory or self.agent.function)
