"""Read what the launcher asked for, and refuse by name what is not supported."""

import os
import re

import psutil

from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.errors import UserError

_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor, context or hybrid parallelism (parallelism_config)",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker's launcher",
    "FSDP_OFFLOAD_PARAMS": "Offloading the trained parameters (fsdp_offload_params)",
}


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def apply_launcher(config: Config) -> Config:
    """Settle the config's `auto` choices that a launcher has a say in."""
    for variable, name in _UNSUPPORTED.items():
        if _is_set(variable):
            raise UserError(
                f"{name} is not supported. Launch with DDP or FSDP2; see configs/launch/."
            )
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError(
            "The launcher's dynamo_backend is not supported. Use rollout.compile=true instead."
        )
    _refuse_lone_process()

    sharded = _is_set("ACCELERATE_USE_FSDP")
    if sharded and os.environ.get("FSDP_VERSION") != "2":
        raise UserError("FSDP1 is not supported. Set fsdp_version: 2 in the launch config.")
    if sharded and config.parallel.mode == "ddp":
        raise UserError(
            "The launcher asks for FSDP2, but parallel.mode=ddp. Remove one of the two."
        )
    if config.parallel.mode == "auto":
        config = with_changes(config, {"parallel.mode": "fsdp2" if sharded else "ddp"})
    if _is_set("FSDP_ACTIVATION_CHECKPOINTING"):
        config = with_changes(config, {"model.activation_checkpointing": True})

    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16"):
        raise UserError(f"mixed_precision={precision} is not supported. Launch with bf16 or no.")
    if precision == "bf16" and config.model.precision == "auto":
        config = with_changes(config, {"model.precision": "bf16"})
    return config


def _refuse_lone_process() -> None:
    """`accelerate launch --cpu --num_processes N` starts one process without MPI, and only its arguments tell."""
    if _is_set("ACCELERATE_USE_CPU") and not {
        "WORLD_SIZE",
        "PMI_SIZE",
        "OMPI_COMM_WORLD_SIZE",
    } & set(os.environ):
        asked = re.search(
            r"--num[-_]processes[ =](\d+)", " ".join(psutil.Process(os.getppid()).cmdline())
        )
        if asked and int(asked[1]) > 1:
            raise UserError(
                f"`accelerate launch --cpu` started one process, not {asked[1]}. "
                f"For several CPU ranks use `torchrun --nproc-per-node {asked[1]} -m rlhf.train`."
            )
