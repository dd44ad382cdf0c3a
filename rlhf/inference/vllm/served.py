"""Use vLLM servers that already serve the policy, as `rlhf evaluate` does."""

from collections.abc import Callable

from rlhf.config.schema import VllmConfig
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.vllm.client import Server
from rlhf.inference.vllm.probe import Probe, logprob_gap
from rlhf.inference.vllm.recovery import ServerPool
from rlhf.inference.vllm.weight_sync import inspect_server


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
