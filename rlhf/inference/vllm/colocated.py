"""Sample with a vLLM engine in this process, which sleeps while the policy trains."""

import gc
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rlhf.distributed.parallelize import ensure_process_group
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError, first_line
from rlhf.inference.sampling import NO_LIMITS, FollowUps, Limits, OnProgress, Response, StopRule
from rlhf.inference.vllm.client import PLAIN_SAMPLING
from rlhf.inference.vllm.probe import TOP_TOKENS, Probe, logprob_gap
from rlhf.models.export.model_files import ModelFiles
from rlhf.models.weights import NamedWeights

logger = logging.getLogger(__name__)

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


class ColocatedSampler:
    """The `Sampler` and the `WeightSync` of an engine on each rank.

    Args:
        engine: This rank's engine, asleep.
        weights: Reads the policy.
        probe: Checks the engine after each load.
        tolerance: The most nats by which it may differ from the policy.
        stop: Says when a response ends.
    """

    def __init__(
        self,
        engine: Engine,
        weights: ModelFiles,
        probe: Probe,
        tolerance: float,
        stop: StopRule,
    ) -> None:
        self._engine = engine
        self._weights = weights
        self._probe = probe
        self._tolerance = tolerance
        self._stop = stop
        self._request_names = map(str, itertools.count())
        self._version: int | None = None
        self._expected_logits = torch.empty(0)

    def capture(self, version: int) -> Callable[[], None]:
        """Note what the policy gives the probe. Its weights are read when sampling starts."""
        if version != self._version:
            self._expected_logits = self._probe.our_logits()
            self._version = version
        return lambda: None

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
        limits: Limits = NO_LIMITS,
    ) -> None:
        """Fill in the responses. See `Sampler.sample`."""
        assert not (limits.truncation.is_active and limits.truncation.is_replayed)
        with self._engine.awake(self._weights.stream()):
            self._check_weights()
            self._generate(responses, temperature, on_progress, follow_ups, limits)

    def _check_weights(self) -> None:
        """A load that raises no error does not show that the engine samples from those weights."""
        temperature = self._probe.temperature
        names = [next(self._request_names) for _ in self._probe.prefixes]
        for name, prefix in zip(names, self._probe.prefixes, strict=True):
            self._engine.submit(
                name, prefix, False, temperature=temperature, max_tokens=1, logprobs=TOP_TOKENS
            )
        answers: dict[str, dict[int, float]] = {}
        while len(answers) < len(names):
            answers |= {output.request: output.logprobs[0] for output in self._engine.step()}
        gap = logprob_gap([answers[name] for name in names], self._expected_logits, temperature)
        logger.debug("vLLM is %.2g nats from version %s of the policy.", gap, self._version)
        if not gap <= self._tolerance:  # a NaN fails this comparison too
            raise UserError(
                f"The log-probs of the vLLM engine are {gap:.2g} nats from ours, beyond "
                f"{self._tolerance:g}. It has not taken all the weights, or computes this model in "
                "another way. Set vllm.colocate=false, or raise vllm.tolerance."
            )

    def _generate(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None,
        limits: Limits,
    ) -> None:
        stop = limits.applied_to(self._stop)
        running = {self._submit(response, temperature, limits): response for response in responses}
        num_ended = 0
        while on_progress(num_ended):
            if follow_ups is not None:
                for response in follow_ups.poll(not running):
                    running[self._submit(response, temperature, limits)] = response
            if not running:
                return
            for output in self._engine.step():
                if self._extend(running[output.request], output, stop):
                    del running[output.request]
                    num_ended += 1
        self._engine.abort(list(running))

    def _submit(self, response: Response, temperature: float, limits: Limits) -> str:
        name = next(self._request_names)
        self._engine.submit(
            name,
            response.context,
            # We look for stop strings ourselves, token by token.
            streams=bool(self._stop.strings_for(response)),
            temperature=temperature,
            top_p=limits.truncation.top_p,
            top_k=limits.truncation.top_k or 0,
            seed=response.next_seed,
            max_tokens=limits.applied_to(self._stop).room(response),
            stop_token_ids=sorted(self._stop.eos_ids),
            logprobs=0,
        )
        return name

    def _extend(self, response: Response, output: Output, stop: StopRule) -> bool:
        """Add an output's tokens to its response, and return whether that has ended."""
        for token, logprobs in zip(output.tokens, output.logprobs, strict=True):
            stop.extend(response, token, logprobs[token])
        has_ended = response.ending is not None
        if has_ended and not output.is_finished:
            self._engine.abort([output.request])
        if output.is_finished and not has_ended:
            needed = len(response.prompt) + stop.limit(response)
            raise RunError(
                f"vLLM ended a response after {len(response.tokens)} tokens, for no reason of "
                f"ours. It needs room for {needed}: raise vllm.memory_fraction, or max_model_len "
                "in vllm.engine_args."
            )
        return has_ended
