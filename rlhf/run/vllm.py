"""Build a sampler on vLLM: on servers, or on an engine in this process."""

import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlhf.config.entries import read_key
from rlhf.config.schema import Config, VllmConfig
from rlhf.core.policy import Policy
from rlhf.core.prompts import Prompts
from rlhf.errors import UserError, refuse_first
from rlhf.inference.sampler_model import WeightSync
from rlhf.inference.sampling import Sampler, StopRule
from rlhf.inference.vllm.client import Server
from rlhf.inference.vllm.colocated import FIXED_ARGUMENTS, ColocatedSampler, Engine
from rlhf.inference.vllm.probe import TOP_TOKENS, Probe
from rlhf.inference.vllm.sampler import VllmSampler
from rlhf.inference.vllm.weight_sync import (
    FolderTransport,
    ServedModel,
    VllmWeightSync,
    base_model_of,
    lora_flags,
)
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.export.model_files import ModelFiles
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import is_stored_whole
from rlhf.utils.files import remove, writing
from rlhf.utils.plugins import require_package

_PROBE_PROMPTS = 4


class Room(NamedTuple):
    """How many tokens a prompt and its response may have on vLLM, and what sets that."""

    name: str
    context: int | None


def check_colocation(config: VllmConfig) -> None:
    """Refuse a `vllm.colocate` that cannot work, before any weights load."""
    if not config.colocate:
        return
    if fixed := config.engine_args.keys() & {"model", "dtype", *FIXED_ARGUMENTS}:
        raise UserError(f"vllm.engine_args cannot set {min(fixed)}: the run decides it. Remove it.")
    require_package("vllm", "vllm.colocate=true")


def check_vllm(config: Config, source: Pretrained, for_training: bool) -> list[Room]:
    """Refuse what vLLM would refuse later, as far as it says before any weights load."""
    options = config.vllm
    if not options.is_used:
        return []
    temperatures = {"eval": config.eval.temperature}
    if for_training:
        temperatures["rollout"] = config.rollout.temperature
    for section, temperature in temperatures.items():
        if temperature and not 0.01 <= temperature <= 2:  # It would raise a lower one in silence.
            raise UserError(
                f"vLLM samples at temperatures from 0.01 to 2, and {section}.temperature is "
                f"{temperature:g}. Change it, or use the built-in sampler."
            )
    length = options.engine_args.get("max_model_len")
    if options.colocate and isinstance(length, int) and length > 0:
        return [Room("vLLM (vllm.engine_args.max_model_len)", length)]
    rooms = []
    for server in [] if config.run.dry else _servers(options):
        length = base_model_of(server).get("max_model_len")
        rooms.append(Room(f"{server.url} (--max-model-len)", length))
        if "model_config" in server.settings:
            sends_adapter = for_training and is_stored_whole(source)
            _check_settings(server, config.model.lora.rank if sends_adapter else 0)
    return rooms


def _check_settings(server: Server, rank: int) -> None:
    settings = server.settings
    most_rank = 0
    if settings.get("lora_config") and settings.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        most_rank = settings["lora_config"]["max_lora_rank"]
    taken = f"adapters up to rank {most_rank}" if most_rank else "no new adapters"
    refuse_first(
        [
            (
                rank > most_rank,
                f"model.lora.rank is {rank}, and {server.url} takes {taken}. Start it with "
                f"{lora_flags(rank)}.",
            ),
            (
                0 <= settings["model_config"].get("max_logprobs", TOP_TOKENS) < TOP_TOKENS,
                f"{server.url} gives too few log-probs to be checked. Start it with "
                f"--max-logprobs {TOP_TOKENS} or more.",
            ),
        ]
    )


def _servers(config: VllmConfig) -> list[Server]:
    key = read_key(config.key_variable, "vllm.key_variable") if config.urls else None
    return [Server(url, config.timeout_seconds, key) for url in dict.fromkeys(config.urls)]


@dataclass(frozen=True)
class VllmBuilder:
    """Its methods are a `Generator`'s `open_sampler`. Every rank must call the same one.

    Attributes:
        network: The policy's, at the temperature at which the engine is compared with it.
        resources: Closes what it opens.
    """

    config: VllmConfig
    policy: Policy
    network: PolicyNetwork
    prompts: Prompts
    max_rows: int
    resources: ExitStack

    def on_servers(self, run: Path, run_id: str, stop: StopRule) -> tuple[Sampler, WeightSync]:
        """Return a sampler on the servers of `vllm.urls`."""
        config = self.config
        servers = _servers(config)
        name_prefix = f"rlhf-{run_id}-"

        def clear_folder() -> str:
            folder = Path(config.folder or run).resolve() / f"{name_prefix}served"
            with writing(folder):  # A run that was killed has left its weights there.
                remove(folder, [item.name for item in folder.glob(f"{name_prefix}*")])
            return str(folder)

        transport = FolderTransport(
            self.policy.exporter, Path(self.policy.world.on_main(clear_folder)), name_prefix
        )
        weight_sync = VllmWeightSync(
            servers,
            config,
            transport,
            self._probe(),
            self.policy.files.source,
            self.policy.world,
            name_prefix,
        )
        self.resources.enter_context(closing(weight_sync))
        return VllmSampler(weight_sync, stop, self.max_rows), weight_sync

    def already_served(self, stop: StopRule) -> tuple[Sampler, WeightSync]:
        """Return a sampler on servers that have the policy already, and are sent no weights."""
        served = ServedModel(_servers(self.config), self.config, self._probe(), self.policy.world)
        return VllmSampler(served, stop, self.max_rows), served

    def colocated(self, stop: StopRule) -> tuple[Sampler, WeightSync]:
        """Return a sampler on an engine in this process."""
        source = self.policy.files.source
        dtype = self.policy.precision.matmul_dtype
        # On a CPU, vLLM keeps a packed copy of a tied head, which it never reloads.
        weights = ModelFiles(
            self.policy.actor.weights, dtype, unties_head=self.policy.world.device.type == "cpu"
        )
        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        weights.write_config(folder)
        source.save_processor(folder, self.policy.tokenizer)
        arguments = {
            "dtype": str(dtype).removeprefix("torch."),
            "gpu_memory_utilization": self.config.memory_fraction,
            "max_num_seqs": self.max_rows,
            "skip_tokenizer_init": not source.is_multimodal,
            "trust_remote_code": source.trust_remote_code,
        }
        engine = Engine(folder, arguments | self.config.engine_args, self.policy.world)
        self.resources.enter_context(closing(engine))
        probe = self._probe()
        tolerance = self.config.tolerance or probe.tolerance(dtype)
        sampler = ColocatedSampler(engine, weights, probe, tolerance, stop)
        return sampler, sampler

    def _probe(self) -> Probe:
        rows = self.prompts.rows
        prompts = [rows[index].tokens for index in rows.first(_PROBE_PROMPTS)]
        return Probe(self.network, self.policy.precision, prompts)
