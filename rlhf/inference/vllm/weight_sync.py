"""Bring the policy's weights to vLLM servers, or find them there, and check what they serve."""

import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf.config.schema import VllmConfig
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.inference.vllm.client import Busy, Failed, Refused, Server, ServerPool, Unavailable
from rlhf.inference.vllm.probe import Probe, TopLogprobs, logprob_gap
from rlhf.models.export.exporter import Exporter
from rlhf.models.loading.pretrained import Pretrained
from rlhf.utils.files import remove

logger = logging.getLogger(__name__)

_MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that the flag takes
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class WeightTransport(Protocol):
    """A way for weights to reach a server. Transfer over NCCL would be another such class."""

    @property
    def sends_adapter(self) -> bool:
        """Whether a server gets an adapter under the version's name, and not full weights."""

    def capture(self, version_name: str, dtype: torch.dtype) -> None:
        """Offer the policy as it is now, with any full weights in `dtype`. All ranks call this."""

    def load(self, server: Server, version_name: str) -> None:
        """Have a server take a version that is on offer. Any rank may call this alone."""

    def discard_earlier(self, version_name: str) -> None:
        """Free what earlier versions hold, once every server has this one. Rank 0 calls this."""

    def close(self, servers: list[Server]) -> None:
        """Remove all that this run has left."""


class FolderTransport:
    """Writes each version to a shared folder, and asks the servers to read it from there.

    Args:
        exporter: Writes the weights.
        folder: Where the versions go. It is removed at the end.
        name_prefix: Begins the name of every adapter of this run.
    """

    def __init__(self, exporter: Exporter, folder: Path, name_prefix: str) -> None:
        self.sends_adapter = exporter.writes_adapter
        self._exporter = exporter
        self._folder = folder
        self._name_prefix = name_prefix
        self._offered: list[str] = []
        lora = exporter.lora
        self._has_experts = bool(lora and lora.target_parameters)
        self._rank = max([lora.r, *lora.rank_pattern.values()]) if lora else 0

    def capture(self, version_name: str, dtype: torch.dtype) -> None:
        self._exporter.export_weights(self._folder / version_name, dtype)
        self._offered.append(version_name)

    def load(self, server: Server, version_name: str) -> None:
        try:
            if self.sends_adapter:
                self._load_adapter(server, version_name)
            else:
                self._load_full_weights(server, version_name)
        except (Refused, Failed) as error:
            # vLLM answers 500 for weights that it will never take. Only a dead engine may mend.
            if isinstance(error, Failed):
                server.call("/health")
            if version_name in self._adapter_names(server):
                return  # another rank was quicker
            flags = "VLLM_SERVER_DEV_MODE=1"
            if self.sends_adapter:
                flags = (
                    lora_flags(self._rank) + " --enable-mixed-moe-lora-format" * self._has_experts
                )
            raise UserError(
                f"{error}\nIt must be started with {flags}, and be able to read {self._folder}."
            ) from None

    def discard_earlier(self, version_name: str) -> None:
        # While a thread samples ahead, later versions may be on offer already.
        while self._offered[0] != version_name:
            earlier = self._offered.pop(0)
            with suppress(OSError):
                remove(self._folder, [earlier])

    def close(self, servers: list[Server]) -> None:
        for server in servers:
            server.seconds = min(server.seconds, 5)  # a server that hangs must not delay the exit
            with suppress(RunError):
                _unload_adapters(server, self._adapter_names(server))
        with suppress(OSError):
            remove(self._folder, self._offered)

    def _load_full_weights(self, server: Server, version_name: str) -> None:
        arguments = {"weights_path": str(self._folder / version_name)}
        server.call("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        _reset_prefix_cache(server)

    def _load_adapter(self, server: Server, version_name: str) -> None:
        loaded = self._adapter_names(server)
        _unload_adapters(server, loaded - {version_name})
        if version_name not in loaded:
            body = {"lora_name": version_name, "lora_path": str(self._folder / version_name)}
            server.call("/v1/load_lora_adapter", body | {"is_3d_lora_weight": self._has_experts})

    def _adapter_names(self, server: Server) -> set[str]:
        """Return this run's adapters on a server, also those of a process that was killed."""
        names = (model["id"] for model in server.models())
        return {name for name in names if name.startswith(self._name_prefix)}


def lora_flags(rank: int) -> str:
    """Return what a server must be started with to take adapters of this rank."""
    enough = next((size for size in _MAX_LORA_RANKS if size >= rank), rank)
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora --max-lora-rank {enough}"


def _reset_prefix_cache(server: Server) -> None:
    """Make a server forget the keys and values that its old weights computed."""
    # It cannot while requests are running, such as some that timed out, unless it restarts them.
    for route in ("/reset_prefix_cache", "/reset_prefix_cache?reset_running_requests=true"):
        reply = server.call(route, {})
        if not isinstance(reply, dict) or reply.get("success") is not False:
            return
    raise RunError(
        f"{server.url} could not reset its prefix cache, so it would mix old weights with new "
        "ones. Stop its other clients, or start it with --no-enable-prefix-caching; then repeat "
        "the command."
    )


def _unload_adapters(server: Server, names: set[str]) -> None:
    for name in names:
        with suppress(Refused):
            server.call("/v1/unload_lora_adapter", {"lora_name": name})


class _Version(NamedTuple):
    name: str
    probe_logits: Tensor


class ServerInfo(NamedTuple):
    base_model: str
    dtype_name: str | None  # only a server in development mode says
    tolerance: float  # in nats


class VllmWeightSync:
    """The `WeightSync` of vLLM servers.

    Every rank must make one, while the policy is still the model that `source` names.
    """

    def __init__(
        self,
        servers: list[Server],
        config: VllmConfig,
        transport: WeightTransport,
        probe: Probe,
        source: Pretrained,
        world: World,
        name_prefix: str,
    ) -> None:
        self.pool = ServerPool(servers, config.retries, self._restore, world)
        self._transport = transport
        self._probe = probe
        self._source = source
        self._world = world
        # A server caches prefixes by the adapter's name, so a resumed run must not use one again.
        self._name_prefix = name_prefix + world.on_main(lambda: uuid.uuid4().hex[:6])
        self._start = _Version("", probe.our_logits())
        self._previous = self._start
        self._current = self._start
        self._newest = self._start
        with world.propagate_errors():
            self._info = {
                server.url: inspect_server(server, config.tolerance, probe) for server in servers
            }
        # Servers that differ, or do not say, round float32 weights by themselves.
        dtype_names = {info.dtype_name for info in self._info.values()}
        dtype_name = world.gather(dtype_names.pop() if len(dtype_names) == 1 else None)[0]
        self._dtype = _DTYPES.get(str(dtype_name), torch.float32)

    def model_name(self, server: Server) -> str:
        """Return the name under which a server serves the current version."""
        if self._transport.sends_adapter:
            return self._current.name
        return self._info[server.url].base_model

    def capture(self, version: int) -> Callable[[], None]:
        """Take the policy as it is now. See `WeightSync.capture`."""
        name = f"{self._name_prefix}-{version}"
        if name != self._newest.name:
            self._transport.capture(name, self._dtype)
            self._newest = _Version(name, self._probe.our_logits())
        captured = self._newest

        def send_to_all() -> None:
            self.pool.on_each(self._load)
            self._transport.discard_earlier(name)

        def activate() -> None:
            if name == self._current.name:
                return
            self._previous = self._current
            self._current = captured
            self._world.on_main(send_to_all)

        return activate

    def confirm(self) -> None:
        """Check the servers before sampling: one that has restarted serves its base model."""

        def check(server: Server) -> None:
            if self._mismatch(server):
                logger.warning(
                    "%s has lost our weights, as after a restart. It gets them again.", server.url
                )
                self._load(server)

        self.pool.on_each(check)

    def close(self) -> None:
        """Remove the run's weights from the servers and the disk."""
        if self._world.is_main:
            self._transport.close(self.pool.servers)

    def _restore(self, server: Server, failure: RunError) -> None:
        # A restart may not show in the probe while the policy is still close to the base model.
        may_have_restarted = not isinstance(failure, Busy)
        if may_have_restarted or self._mismatch(server):
            self._load(server)

    def _load(self, server: Server) -> None:
        self._transport.load(server, self._current.name)
        if mismatch := self._mismatch(server):
            raise UserError(mismatch)

    def _mismatch(self, server: Server) -> str | None:
        """Return what is wrong with a server's log-probabilities, or None if they are ours."""
        served = self._probe.ask(server, self.model_name(server))
        gap = logprob_gap(served, self._current.probe_logits, self._probe.temperature)
        info = self._info[server.url]
        if gap <= info.tolerance:
            return None
        cause = self._likeliest_cause(served, info, close_enough=min(info.tolerance, gap / 2))
        return (
            f"The log-probs of {server.url} are {gap:.2g} nats from ours, beyond "
            f"{info.tolerance:g}. {cause}"
        )

    def _likeliest_cause(self, served: TopLogprobs, info: ServerInfo, close_enough: float) -> str:
        """Find out which known fault would give the server's numbers."""
        sends_adapter = self._transport.sends_adapter
        temperature = self._probe.temperature
        untempered = "They are untempered. Start it with --logprobs-mode processed_logprobs."
        stale = (
            "It still serves old weights: it accepted the new ones, but they did not take effect. "
        )
        stale += "Check vllm.folder." if sends_adapter else "Train an adapter with model.lora.rank."
        gap, cause = min(
            (logprob_gap(served, self._current.probe_logits, 1.0), untempered),
            (logprob_gap(served, self._previous.probe_logits, temperature), stale),
            (logprob_gap(served, self._start.probe_logits, temperature), stale),
        )
        if gap <= close_enough:
            return cause
        cause = (
            f"It serves another model ({info.base_model}), or damaged weights. Start it on "
            f"{self._source.base}, unquantised; or raise vllm.tolerance."
        )
        if not sends_adapter and getattr(self._source.config, "tie_word_embeddings", False):
            cause += (
                " On a CPU, vLLM reloads all but a tied output head: "
                "train an adapter with model.lora.rank."
            )
        return cause


def inspect_server(server: Server, tolerance: float | None, probe: Probe) -> ServerInfo:
    """Find a server's base model, and how far its log-probabilities may be from ours."""
    base_model = base_model_of(server)["id"]
    dtype = server.settings.get("model_config", {}).get("dtype")
    dtype_name = dtype and str(dtype).removeprefix("torch.")
    if tolerance is None:
        tolerance = probe.tolerance(_DTYPES.get(str(dtype_name)))
    logger.info("vLLM: %s, checked to within %g nats", server.url, tolerance)
    return ServerInfo(base_model, dtype_name, tolerance)


def base_model_of(server: Server) -> dict[str, Any]:
    """Return the model that a server was started on, as it lists it."""
    try:
        return server.models()[0]
    except Unavailable as error:
        raise UserError(f"{error}. Start vLLM first, or correct vllm.urls.") from None


class ServedModel:
    """A `WeightSync` that sends nothing. It finds the policy among each server's models.

    Every rank must make one.
    """

    def __init__(
        self, servers: list[Server], config: VllmConfig, probe: Probe, world: World
    ) -> None:
        self.pool = ServerPool(servers, config.retries, lambda server, _: self._find(server), world)
        self._probe = probe
        self._our_logits = probe.our_logits()
        self._names: dict[str, str] = {}
        with world.propagate_errors():
            self._info = {
                server.url: inspect_server(server, config.tolerance, probe) for server in servers
            }

    def model_name(self, server: Server) -> str:
        """Return the name under which a server serves the policy."""
        return self._names[server.url]

    def capture(self, version: int) -> Callable[[], None]:
        """Do nothing, since the policy never changes."""
        return lambda: None

    def confirm(self) -> None:
        """Check the servers before sampling."""
        self.pool.on_each(self._find)

    def _find(self, server: Server) -> None:
        """Choose the closest of the base model and its adapters, which may differ only a little."""
        gaps = {}
        for model in server.models():
            served = self._probe.ask(server, model["id"])
            gaps[model["id"]] = logprob_gap(served, self._our_logits, self._probe.temperature)
        name = min(gaps, key=gaps.__getitem__)
        tolerance = self._info[server.url].tolerance
        if not gaps[name] <= tolerance:
            raise UserError(
                f"{server.url} does not serve the model to be scored: the log-probs of {name} are "
                f"{gaps[name]:.2g} nats from ours, beyond {tolerance:g}. Evaluation sends no "
                "weights. Start the server on the result of rlhf export, or set 'vllm.urls=[]'."
            )
        self._names[server.url] = name
