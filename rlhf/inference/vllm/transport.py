"""Move a version of the policy to the servers, through a folder that they can read."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

import torch

from rlhf.errors import RunError, UserError
from rlhf.inference.vllm.client import Refused, Server
from rlhf.models.export import Exporter
from rlhf.utils.files import remove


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

    def capture(self, version_name: str, dtype: torch.dtype) -> None:
        self._exporter.export_weights(self._folder / version_name, dtype)
        self._offered.append(version_name)

    def load(self, server: Server, version_name: str) -> None:
        try:
            if self.sends_adapter:
                self._load_adapter(server, version_name)
            else:
                self._load_full_weights(server, version_name)
        except Refused as error:
            if version_name in self._adapter_names(server):
                return  # another rank was quicker
            flags = "VLLM_SERVER_DEV_MODE=1"
            if self.sends_adapter:
                flags = (
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that "
                    "is enough"
                )
            raise UserError(
                f"{error}\nStart it with {flags}. It must be able to read {self._folder}."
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
            server.call("/v1/load_lora_adapter", body)

    def _adapter_names(self, server: Server) -> set[str]:
        """Return this run's adapters on a server, also those of a process that was killed."""
        names = (model["id"] for model in server.models())
        return {name for name in names if name.startswith(self._name_prefix)}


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
