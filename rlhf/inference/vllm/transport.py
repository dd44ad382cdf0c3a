"""Move a version of the policy to the servers, through a folder that they can read."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from rlhf.errors import RunError, UserError
from rlhf.inference.vllm.client import Refused, Server
from rlhf.models.export import Exporter
from rlhf.utils.files import new_folder


class WeightTransport(Protocol):
    """A way for weights to reach a server."""

    @property
    def sends_adapter(self) -> bool:
        """Whether a server gets an adapter under the version's name, and not full weights."""

    def capture(self, version_name: str) -> Callable[[], None]:
        """Take the policy as it is now, on every rank. Rank 0 calls the result to offer it."""

    def load(self, server: Server, version_name: str) -> None:
        """Have a server take the version that is on offer."""

    def discard_others(self, version_name: str) -> None:
        """Free what earlier versions hold, once every server has this one."""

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

    def capture(self, version_name: str) -> Callable[[], None]:
        tensors = self._exporter.gather(snapshot=True)

        def offer() -> None:
            with new_folder(self._folder / version_name) as folder:
                self._exporter.write(folder, tensors)

        return offer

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

    def discard_others(self, version_name: str) -> None:
        for folder in self._folder.iterdir():
            if folder.name != version_name:
                shutil.rmtree(folder)

    def close(self, servers: list[Server]) -> None:
        for server in servers:
            server.seconds = min(server.seconds, 5)  # a server that hangs must not delay the exit
            with suppress(RunError):
                _unload_adapters(server, self._adapter_names(server))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _load_full_weights(self, server: Server, version_name: str) -> None:
        arguments = {"weights_path": str(self._folder / version_name)}
        server.call("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        server.call("/reset_prefix_cache", {})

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


def _unload_adapters(server: Server, names: set[str]) -> None:
    for name in names:
        with suppress(Refused):
            server.call("/v1/unload_lora_adapter", {"lora_name": name})
