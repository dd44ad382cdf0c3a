"""Read what the launcher asked for, and find the network on which the ranks meet."""

import ipaddress
import os
import socket
from dataclasses import replace

import psutil

from rlhf.config.schema import Config, ModelConfig, ParallelConfig
from rlhf.errors import UserError

_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Accelerate's parallelism_config",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker's launcher",
    "FSDP_OFFLOAD_PARAMS": "Offloading the trained parameters (fsdp_offload_params)",
}
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")

# Containers and virtual machines add these interfaces, which lead to no other node.
_VIRTUAL_PREFIXES = ("docker", "veth", "virbr", "br-")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def check_launcher() -> None:
    """Refuse what a launcher may ask for, and is not supported."""
    for variable, name in _UNSUPPORTED.items():
        if _is_set(variable):
            raise UserError(
                f"{name} is not supported. Launch with DDP or FSDP2; see configs/launch/."
            )
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("The launcher's dynamo_backend is not supported. Set it to no.")
    _refuse_lone_process()
    # With this on, transformers leaves the weights of a node's other ranks at 0, and says nothing.
    if _is_set("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"

    if _is_set("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") != "2":
        raise UserError("FSDP1 is not supported. Set fsdp_version: 2 in the launch config.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16", "fp16"):
        raise UserError(f"mixed_precision={precision} is not supported. Choose bf16, fp16 or no.")


def follow_launcher(
    model: ModelConfig, parallel: ParallelConfig
) -> tuple[ModelConfig, ParallelConfig]:
    """Settle the `auto` choices that a launcher has a say in."""
    check_launcher()
    sharded = _is_set("ACCELERATE_USE_FSDP")
    if sharded and parallel.mode == "ddp":
        raise UserError(
            "The launcher asks for FSDP2, but parallel.mode=ddp. Remove one of the two."
        )
    if parallel.mode == "auto":
        parallel = replace(parallel, mode="fsdp2" if sharded else "ddp")
    if _is_set("FSDP_ACTIVATION_CHECKPOINTING"):
        model = replace(model, activation_checkpointing=True)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision != "no" and model.precision == "auto":
        model = replace(model, precision=precision)
    return model, parallel


def apply_launcher(config: Config) -> Config:
    """Return the config as `follow_launcher` settles it."""
    model, parallel = follow_launcher(config.model, config.parallel)
    return replace(config, model=model, parallel=parallel)


def _refuse_lone_process() -> None:
    """Refuse `accelerate launch --cpu --num_processes N`, which starts one process without MPI.

    Accelerate sets the address of a main process only when it was asked for several.
    """
    expects_peers = "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
    has_peers = any(variable in os.environ for variable in _WORLD_SIZE_VARIABLES)
    if _is_set("ACCELERATE_USE_CPU") and expects_peers and not has_peers:
        raise UserError(
            "`accelerate launch --cpu` started one process, not several. For N ranks on the CPU "
            "use `torchrun --nproc-per-node N -m rlhf.train`. For one, unset MASTER_ADDR."
        )


def choose_gloo_interface() -> None:
    """Set GLOO_SOCKET_IFNAME if the run spans nodes and gloo's own choice would be loopback.

    Gloo listens at whatever the host name resolves to, which Debian and Ubuntu make 127.0.1.1.
    """
    world_size = os.environ.get("WORLD_SIZE", "1")
    spans_nodes = int(world_size) > int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    if not spans_nodes or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    main_host = os.environ.get("MASTER_ADDR", "")
    if main_host == "localhost" or main_host.startswith("127."):  # the nodes are one machine
        return
    if _outside_address(socket.gethostname()) is not None:
        return

    networks = _outside_networks()
    main_address = _outside_address(main_host)
    names = list(networks)
    if main_address is not None:
        names = [name for name in names if main_address in networks[name]] or names
    if len(names) != 1:
        raise UserError(
            f"The host name {socket.gethostname()} does not resolve to an address that other nodes "
            "can reach. Set GLOO_SOCKET_IFNAME to the interface that leads to them. This node "
            f"has: {', '.join(networks) or 'only loopback'}."
        )
    os.environ["GLOO_SOCKET_IFNAME"] = names[0]


def _outside_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the first address of a host, unless it has none or that is loopback."""
    try:
        first = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return None
    address = ipaddress.ip_address(first[4][0])
    return None if address.is_loopback else address


def _outside_networks() -> dict[str, ipaddress.IPv4Network]:
    """Return the network of each interface that is up and may lead to another node."""
    states = psutil.net_if_stats()
    networks: dict[str, ipaddress.IPv4Network] = {}
    for name, entries in psutil.net_if_addrs().items():
        if name.startswith(_VIRTUAL_PREFIXES) or name not in states or not states[name].isup:
            continue
        for entry in entries:
            if entry.family == socket.AF_INET and not entry.address.startswith("127."):
                cidr = f"{entry.address}/{entry.netmask or 32}"
                networks.setdefault(name, ipaddress.IPv4Network(cidr, strict=False))
    return networks
