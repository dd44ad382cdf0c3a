"""A vLLM engine in this process. This is the only module that imports vLLM."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rlhf.distributed.parallelize import ensure_process_group
from rlhf.distributed.world import World
from rlhf.errors import UserError, first_line
from rlhf.inference.vllm.client import PLAIN_SAMPLING
from rlhf.models.weights import NamedWeights

# The user's `vllm.engine_args` cannot change these.
FIXED_ARGUMENTS: dict[str, Any] = {
    "distributed_executor_backend": "external_launcher",
    # Each rank samples other prompts, so its engine must not wait for the others.
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "load_format": "dummy",  # the weights come from the trainer
    "generation_config": "vllm",
    "logprobs_mode": "processed_logprobs",
}


class Output(NamedTuple):
    """What a request has sampled since its last output.

    Attributes:
        request: The name under which it was submitted.
        tokens: The new token ids.
        logprobs: For each, the log-probabilities by id of itself and of any likeliest tokens.
        is_finished: Whether the engine has ended the request.
    """

    request: str
    tokens: list[int]
    logprobs: list[dict[int, float]]
    is_finished: bool


class Engine:
    """Holds no memory on the GPU except inside `awake`. Every rank must make one.

    Args:
        folder: Holds the model's config, and needs no weights.
        arguments: Arguments of `vllm.LLM`, beside the `FIXED_ARGUMENTS`.
        world: The ranks.
    """

    def __init__(self, folder: Path, arguments: dict[str, Any], world: World) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        import vllm

        self._vllm = vllm
        self._is_cuda = world.device.type == "cuda"
        ensure_process_group(world.device)
        self._free_cached_memory()
        defaults = {"enable_sleep_mode": self._is_cuda, "max_model_len": -1}
        try:
            with _rank_variables(world):
                self._llm = vllm.LLM(str(folder), **defaults | arguments | FIXED_ARGUMENTS)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"vLLM could not start: {error}\nCheck vllm.memory_fraction and vllm.engine_args."
            ) from error
        self._llm.sleep(level=2)

    @contextmanager
    def awake(self, weights: NamedWeights) -> Iterator[None]:
        """Wake the engine with these weights. Afterwards it drops them, and its cache."""
        self._free_cached_memory()
        # The cache wakes last, so that the weights have room while they are gathered.
        self._llm.wake_up(tags=["weights"])
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self._free_cached_memory()
        self._llm.wake_up(tags=["kv_cache"])
        try:
            yield
        finally:
            self._llm.sleep(level=2)  # this also ends any request, and empties the prefix cache

    def submit(self, request: str, prompt: list[int], streams: bool, **settings: Any) -> None:
        """Queue a request. Unless it `streams`, its only output comes at its end."""
        kinds = self._vllm.sampling_params.RequestOutputKind
        parameters = self._vllm.SamplingParams(
            **PLAIN_SAMPLING | settings,
            detokenize=False,
            output_kind=kinds.DELTA if streams else kinds.FINAL_ONLY,
        )
        try:
            self._llm.llm_engine.add_request(request, {"prompt_token_ids": prompt}, parameters)
        except (ValueError, self._vllm.exceptions.VLLMClientError) as error:
            raise UserError(
                f"vLLM refused a prompt: {first_line(error)} Raise vllm.memory_fraction, or set "
                "max_model_len in vllm.engine_args."
            ) from error

    def step(self) -> list[Output]:
        """Run one forward pass."""
        outputs = []
        for result in self._llm.llm_engine.step():
            completion = result.outputs[0]
            logprobs = [
                {token: entry.logprob for token, entry in position.items()}
                for position in completion.logprobs or ()
            ]
            tokens = list(completion.token_ids)
            outputs.append(Output(result.request_id, tokens, logprobs, result.finished))
        return outputs

    def abort(self, requests: list[str]) -> None:
        """Stop sampling for these requests."""
        self._llm.llm_engine.abort_request(requests)

    def close(self) -> None:
        """Free the engine. Its own `shutdown` would also leave the trainer's process group."""
        del self._llm
        gc.unfreeze()  # vLLM freezes all that exists once it has started
        gc.collect()

    def _free_cached_memory(self) -> None:
        if self._is_cuda:
            torch.cuda.empty_cache()


@contextmanager
def _rank_variables(world: World) -> Iterator[None]:
    """Set the variables of torchrun that vLLM reads, if another launcher or none was used."""
    needed = {"RANK": world.rank, "LOCAL_RANK": world.device.index or 0}
    missing = {name: str(value) for name, value in needed.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del os.environ[name]
