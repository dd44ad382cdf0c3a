"""Every option of a run, with its default, range and meaning.

The table in docs/configuration.md is written from these classes.
"""

from dataclasses import dataclass, field
from typing import Any

from rlhf.config.schema.data import DataConfig
from rlhf.config.schema.model import CriticConfig, LoraConfig, ModelConfig, TeacherConfig
from rlhf.config.schema.option import option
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
    )
    stage: str = option(
        "rl",
        "What is trained: a policy by RL, by SFT or by DPO, or a reward model.",
        choices=("rl", "sft", "reward_model", "dpo"),
    )
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    kl: KLConfig = field(default_factory=KLConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    vllm: VllmConfig = field(default_factory=VllmConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    update: UpdateConfig = field(default_factory=UpdateConfig)
    supervised: SupervisedConfig = field(default_factory=SupervisedConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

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
