"""Every part of a run that a rehearsal replaces, apart from the device and the ranks."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.distributed.parallelize import Parallelizer
from rlhf.inference.vllm.teacher import ServedTeacher
from rlhf.kernels.cpu.linear import is_sped_up
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.reward_model import RewardModel
from rlhf.planning.ledger import Ledger
from rlhf.planning.workload import EOS_ID, stand_in_tokenizer
from rlhf.utils.progress import Progress


@contextmanager
def stand_ins(config: Config, folder: Path, ledger: Ledger) -> Iterator[None]:
    """Replace what would read a file, reach a server or start a thread, and follow the phases."""
    tokenizer = stand_in_tokenizer()
    enter_phase = Progress.phase
    score = RewardModel.score
    place_frozen = Parallelizer.place_frozen

    @contextmanager
    def phase(progress: Progress, name: str) -> Iterator[None]:
        with enter_phase(progress, name), patch.object(ledger, "phase", name):
            yield

    def score_one_batch(model: RewardModel, sequences: list[list[int]]) -> list[float]:
        score(model, sequences[: max(config.update.token_budget // len(sequences[0]), 1)])
        return [0.0] * len(sequences)

    def place_as_stored(parallel: Parallelizer, model: nn.Module, layers: list[nn.Module]) -> None:
        if config.hardware == "cpu" and not parallel.is_sharded:
            _keep_published_dtype(model, config.model.trust_remote_code)
        place_frozen(parallel, model, layers)

    replacements: list[AbstractContextManager[Any]] = [
        patch.dict(os.environ, RLHF_CACHE_DIR=str(folder / "cache")),
        patch.object(logging.getLogger("rlhf"), "handlers", [logging.NullHandler()]),
        patch.object(Pretrained, "tokenizer", lambda _: tokenizer),
        patch.object(Pretrained, "eos_ids", lambda *_: frozenset([EOS_ID])),
        patch.object(Progress, "phase", phase),
        patch.object(RewardModel, "score", score_one_batch),
        patch.object(ServedTeacher, "__init__", _without_server),
        patch.object(ServedTeacher, "learn_ends", lambda *_: None),
        patch.object(ServedTeacher, "logprobs", _made_up_logprobs),
        patch.object(Parallelizer, "place_frozen", place_as_stored),
        patch("rlhf.models.loading.policy_files.ImageStore", lambda *_: None),
        patch("rlhf.kernels.cpu.fused._tied_embedding", _lookup_without_gradient),
        patch("rlhf.core.trainer.Prefetcher", _InTurn),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        yield


def _without_server(teacher: ServedTeacher, *_: Any) -> None:
    teacher.fingerprint = ""
    teacher.context = None
    teacher.ends = None
    teacher.num_ids = 2**31


def _made_up_logprobs(_: ServedTeacher, episodes: list[Episode]) -> list[list[float]]:
    return [[-2.0] * episode.response_width for episode in episodes]


def _lookup_without_gradient(module: nn.Embedding, tokens: Tensor) -> Tensor:
    """A CPU gives a tied embedding a sparse gradient, which is small and has no fake form."""
    return module.weight.detach()[tokens].requires_grad_(module.weight.requires_grad)


def _keep_published_dtype(frozen: nn.Module, trust_remote_code: bool) -> None:
    """A CPU keeps a frozen matrix in bf16 if its numbers allow it. Without them, ask the config."""
    model: Any = getattr(frozen, "model", frozen)
    published = Pretrained(model.config.name_or_path, "model.name", trust_remote_code).config
    if published.dtype != torch.bfloat16:
        return
    embedding = model.get_input_embeddings().weight
    for layer in model.modules():
        if is_sped_up(layer) and layer.weight is not embedding:
            layer.weight.data = layer.weight.bfloat16()


class _InTurn:
    """Stands in for the thread that samples ahead. The phases' peaks are added up afterwards."""

    def __init__(self, source: Any, *_: Any) -> None:
        self.collect = source.collect

    def close(self) -> None:
        pass


class NoServers:
    """Stands in for the way in which weights reach vLLM servers."""

    def capture(self, version: int) -> Callable[[], None]:
        return lambda: None
