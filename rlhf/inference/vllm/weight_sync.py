"""Give the servers each version of the policy through a shared folder, and check that they serve it."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from rlhf.config.schema import VllmConfig
from rlhf.errors import Interrupted, RunError, UserError
from rlhf.inference.vllm.client import Busy, Refused, Server, Unavailable
from rlhf.inference.vllm.probe import Probe, gap
from rlhf.models.export import Exporter
from rlhf.utils.files import new_folder
from rlhf.utils.threads import in_background

logger = logging.getLogger(__name__)

T = TypeVar("T")
_TOLERANCE_32_BITS, _TOLERANCE_16_BITS = 1e-3, 0.1
_LONGEST_PAUSE_SECONDS = 30


@dataclass(frozen=True)
class _Version:
    name: str
    logits: Tensor  # of the probe


class ServedWeights:
    def __init__(
        self,
        servers: list[Server],
        options: VllmConfig,
        exporter: Exporter,
        probe: Probe,
        run: Path,
        run_id: str,
    ) -> None:
        """Collective, while the policy is still the starting model."""
        self.servers, self._options, self._exporter, self._probe = servers, options, exporter, probe
        self._world = world = exporter.world
        self._prefix = f"rlhf-{run_id}-"
        self._folder = Path(
            world.on_main(
                lambda: str(Path(options.folder or run).resolve() / f"{self._prefix}served")
            )
        )
        # A server caches prefixes by the adapter's name, so a resumed run must not use one again.
        self._attempt = world.on_main(lambda: uuid.uuid4().hex[:6])
        self._start = self._logits()
        self._current = self._previous = _Version("", self._start)
        self._bases: dict[str, str] = {}
        self._tolerances: dict[str, float] = {}
        with world.propagate_errors():
            for server in servers:
                self._meet(server)

    def model_name(self, server: Server) -> str:
        return self._current.name if self._exporter.gives_adapter else self._bases[server.url]

    def capture(self, version: int) -> Callable[[], None]:
        name = f"{self._prefix}{self._attempt}-{version}"
        tensors, captured = self._exporter.gather(), _Version(name, self._logits())

        def adopt() -> None:
            if captured.name != self._current.name:
                self._previous, self._current = self._current, captured
                self._world.on_main(lambda: self._distribute(tensors))

        return adopt

    def confirm(self) -> None:
        """Before sampling: a server that has restarted since the last version came would serve its base model."""

        def check(server: Server) -> None:
            if self._fault(server):
                logger.warning(
                    "%s has lost our weights, as after a restart. It gets them again.", server.url
                )
                self._load(server)

        self._on_each(check)

    def with_retries(self, server: Server, request: Callable[[], T]) -> T:
        """With retries. After any request's failure, none is sent until the server is known to have our weights."""
        for _ in range(self._options.retries + 1):
            with server.lock:
                if server.failure is not None:
                    self._recover(server)
            try:
                return request()
            except (Unavailable, Refused) as error:
                if isinstance(error, Refused) and error.status != 404:
                    raise
                server.failure = cause = error
        raise RunError(
            f"{cause} ({self._options.retries + 1} tries). Look at its log, then repeat the command."
        )

    def _recover(self, server: Server) -> None:
        """One thread waits for the server on behalf of all, so they share its tries."""
        while server.recoveries < self._options.retries and not self._world.stop_signal:
            time.sleep(min(2**server.recoveries / 2, _LONGEST_PAUSE_SECONDS))
            server.recoveries += 1
            try:
                # A restart may not show in the check, if the policy is still close to the base model.
                if not isinstance(server.failure, Busy) or self._fault(server):
                    self._load(server)
            except (Unavailable, Refused) as error:
                server.failure = error
            else:
                server.failure, server.recoveries = None, 0
                return
        raise RunError(
            f"{server.failure}, and did not recover. Start it again, then repeat the command."
        )

    def _on_each(self, job: Callable[[Server], None]) -> None:
        """Side by side, and given up at a signal."""
        running = [
            in_background(partial(self.with_retries, server, partial(job, server)))
            for server in self.servers
        ]
        while wait(running, 0.05).not_done:
            if self._world.stop_signal:
                raise Interrupted(self._world.stop_signal)
        for outcome in running:
            outcome.result()

    def close(self) -> None:
        if self._world.is_main:
            for server in self.servers:
                server.seconds = min(server.seconds, 5)
                with suppress(RunError):
                    self._unload(server, keep="")
            shutil.rmtree(self._folder, ignore_errors=True)

    def _logits(self) -> Tensor:
        with self._exporter.weights.current() as model:
            return self._probe.logits(model, self._world.device)

    def _meet(self, server: Server) -> None:
        try:
            self._bases[server.url] = server.models()[0]["id"]
        except Unavailable as error:
            raise UserError(f"{error}. Start vLLM first, or correct vllm.urls.") from None
        dtype = ""
        with suppress(RunError, LookupError, TypeError):  # only a server in development mode says
            dtype = str(
                server.call("/server_info?config_format=json")["vllm_config"]["model_config"][
                    "dtype"
                ]
            )
        is_exact = dtype.endswith("float32") and not self._world.bf16
        self._tolerances[server.url] = self._options.tolerance or (
            _TOLERANCE_32_BITS
            if is_exact
            else _TOLERANCE_16_BITS / min(self._probe.temperature, 1) ** 0.5
        )
        logger.info("vLLM: %s, checked to within %g nats", server.url, self._tolerances[server.url])

    def _distribute(self, tensors: dict[str, Tensor]) -> None:
        with new_folder(self._folder / self._current.name) as folder:
            self._exporter.write(folder, tensors)
        self._on_each(self._load)
        for folder in self._folder.iterdir():
            if folder.name != self._current.name:
                shutil.rmtree(folder)

    def _load(self, server: Server) -> None:
        name, path = self._current.name, str(self._folder / self._current.name)
        try:
            if not self._exporter.gives_adapter:
                server.call(
                    "/collective_rpc",
                    {"method": "reload_weights", "kwargs": {"weights_path": path}},
                )
                server.call("/reset_prefix_cache", {})
            elif name not in self._unload(server, keep=name):
                server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        except Refused as error:
            if name not in (
                model["id"] for model in server.models()
            ):  # or another rank was quicker
                flags = "VLLM_SERVER_DEV_MODE=1"
                if self._exporter.gives_adapter:
                    flags = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that is enough"
                raise UserError(
                    f"{error}\nStart it with {flags}. It must be able to read {self._folder}."
                ) from None
        if fault := self._fault(server):
            raise UserError(fault)

    def _unload(self, server: Server, keep: str) -> list[str]:
        """Drop this run's other adapters, also those of a process that was killed. Returns what was there."""
        names = [model["id"] for model in server.models() if model["id"].startswith(self._prefix)]
        for name in set(names) - {keep}:
            with suppress(Refused):
                server.call("/v1/unload_lora_adapter", {"lora_name": name})
        return names

    def _fault(self, server: Server) -> str | None:
        served, temperature = (
            self._probe.ask(server, self.model_name(server)),
            self._probe.temperature,
        )
        distance, tolerance = (
            gap(served, self._current.logits, temperature),
            self._tolerances[server.url],
        )
        if distance <= tolerance:
            return None
        old = (
            "It still serves old weights: it accepted the new ones, but they did not take effect. "
        )
        old += (
            "Check vllm.folder."
            if self._exporter.gives_adapter
            else "Train an adapter with model.lora.rank."
        )
        suspects = [
            (
                self._current.logits,
                1.0,
                "They are untempered. Start it with --logprobs-mode processed_logprobs.",
            ),
            (self._previous.logits, temperature, old),
            (self._start, temperature, old),
        ]
        nearest, cause = min((gap(served, logits, t), cause) for logits, t, cause in suspects)
        if not nearest <= min(tolerance, distance / 2):
            cause = (
                f"It serves another model ({self._bases[server.url]}), or damaged weights. Start it on "
                f"{self._exporter.source.base}, unquantised; or raise vllm.tolerance."
            )
            if not self._exporter.gives_adapter and getattr(
                self._exporter.source.config, "tie_word_embeddings", False
            ):
                cause += " On a CPU, vLLM reloads all but a tied output head: train an adapter with model.lora.rank."
        return f"The log-probs of {server.url} are {distance:.2g} nats from ours, beyond {tolerance:g}. {cause}"
