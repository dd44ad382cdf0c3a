"""What a rehearsal passes to `prepare` and `build` in place of ranks, files and servers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.distributed.parallelize import Parallelizer
from rlhf.distributed.tensors import read_deferred
from rlhf.distributed.world import World
from rlhf.inference.vllm.teacher import ServedTeacher
from rlhf.kernels.cpu.linear import is_sped_up
from rlhf.models.actor_critic import trained_parameters
from rlhf.models.loading.loader import ModelLoader
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import open_model, open_policy
from rlhf.models.reward_model import RewardModel
from rlhf.planning.ledger import BUCKETS, Ledger
from rlhf.planning.workload import EOS_ID, stand_in_tokenizer
from rlhf.utils.plugins import Objects
from rlhf.utils.progress import Progress

T = TypeVar("T")


class MirroredWorld(World):
    """Rank 0 of a world whose other ranks have the same work as this one, and say what it says."""

    def __init__(self, size: int, device: torch.device, ledger: Ledger) -> None:
        self.rank = 0
        self.size = size
        self.device = device
        self.stop_signal = 0
        self.progress = Progress()
        self.ledger = ledger

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer, self.ledger.phase = self.ledger.phase, name
        try:
            with super().phase(name):
                yield
        finally:
            self.ledger.phase = outer

    def open_side_channel(self) -> Callable[[], None]:
        return lambda: None

    def sum(self, values: Tensor) -> Tensor:
        return values.to("cpu", copy=True)

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def exchange(self, outgoing: Mapping[int, T]) -> list[T]:
        return list(outgoing.values())

    def broadcast(self, values: Tensor) -> Tensor:
        return values


def stand_in_models(config: Config) -> Objects:
    """Return the run's models as `prepare` takes them."""

    def config_only(name: str, key: str) -> _ConfigOnly:
        return _ConfigOnly(open_model(name, key, config.model.trust_remote_code))

    models: dict[str, object] = {"model.name": _ConfigOnly(open_policy(config.model, None))}
    if config.stage != "rl":
        return models
    if config.critic.name:
        models["critic.name"] = config_only(config.critic.name, "critic.name")
    if config.teacher.url:
        models["teacher.name"] = _TeacherWithoutServer()
    elif config.teacher.name:
        models["teacher.name"] = config_only(config.teacher.name, "teacher.name")
    for term, _ in reward_entries(config.reward).values():
        if term.model:
            models[term.model] = config_only(term.model, "reward.model")
    return models


class _ConfigOnly(Pretrained):
    """A checkpoint of which only the config is read. It reads the workload's made-up text."""

    def __init__(self, source: Pretrained) -> None:
        vars(self).update(vars(source))
        self._is_classifier = source.is_classifier
        self.config.reward_format = None  # It may need a chat template.

    @property
    def is_classifier(self) -> bool:
        return self._is_classifier

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return stand_in_tokenizer()

    def eos_ids(self, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
        return frozenset([EOS_ID])

    def image_store(self, tokenizer: PreTrainedTokenizerBase) -> None:
        return None


class _TeacherWithoutServer(ServedTeacher):
    def __init__(self) -> None:
        self.fingerprint, self.context, self.ends, self.num_ids = "", None, None, 2**31

    def learn_ends(self, policy_eos: frozenset[int], stop_ids: frozenset[int]) -> None:
        pass

    def logprobs(self, episodes: list[Episode]) -> list[list[float]]:
        return [[-2.0] * episode.response_width for episode in episodes]


class NoServers:
    """Stands in for the way in which weights reach vLLM servers."""

    def capture(self, version: int) -> Callable[[], None]:
        return lambda: None


class PlannedLoader(ModelLoader):
    """Places models that have no numbers."""

    def __init__(self, config: Config, world: MirroredWorld) -> None:
        super().__init__(world, config.model, config.parallel, config.update, config.run.seed)
        self.parallel = _Parallelizer(world, config, self.precision.matmul_dtype)

    def load_reward_model(self, source: Pretrained, label: int | None) -> RewardModel:
        return _OneBatch(super().load_reward_model(source, label))


class _OneBatch(RewardModel):
    """Runs only the first batch, since the others take no more memory."""

    def __init__(self, model: RewardModel) -> None:
        vars(self).update(vars(model))

    def score(self, sequences: list[list[int]]) -> list[float]:
        super().score(sequences[: max(self._token_budget // len(sequences[0]), 1)])
        return [0.0] * len(sequences)


class _Parallelizer(Parallelizer):
    def __init__(self, world: MirroredWorld, config: Config, matmul_dtype: torch.dtype) -> None:
        super().__init__(world, config.parallel, matmul_dtype)
        self._config = config
        self._ledger = world.ledger
        self._buckets: list[Tensor] = []

    def place_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        if self.is_sharded or self._world.size == 1:
            return super().place_trained(model, layers)
        # DDP's reducer reads numbers, so only its buckets are made: as large as the gradients.
        read_deferred(model, self._device)
        weights = trained_parameters(model.to(self._device)).values()
        self._buckets += [torch.empty_like(weight) for weight in weights]
        self._ledger.name(self._buckets, BUCKETS)
        return model

    def place_frozen(self, model: nn.Module, layers: list[nn.Module]) -> None:
        if self._config.hardware == "cpu" and not self.is_sharded:
            _keep_published_dtype(getattr(model, "model", model), self._config)
        super().place_frozen(model, layers)


def _keep_published_dtype(model: Any, config: Config) -> None:
    """A CPU keeps a frozen matrix in bf16 if its numbers allow it. Without them, ask the config."""
    published = Pretrained(model.config.name_or_path, "model.name", config.model.trust_remote_code)
    if published.config.dtype != torch.bfloat16:
        return
    embedding = model.get_input_embeddings().weight
    for layer in model.modules():
        if is_sped_up(layer) and layer.weight is not embedding:
            layer.weight.data = layer.weight.bfloat16()
