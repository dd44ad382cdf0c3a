"""Sample on vLLM servers, with one request for each response."""

import math
from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from rlhf.errors import RunError
from rlhf.inference.sampling import NO_LIMITS, FollowUps, Limits, OnProgress, Response, StopRule
from rlhf.inference.vllm.client import Server
from rlhf.inference.vllm.weight_sync import ServedModel, VllmWeightSync
from rlhf.utils.threads import in_background

_POLL_SECONDS = 0.02

# A response's token ids and their log-probabilities, as a server gave them.
_Completion = tuple[list[int], list[float | None]]


class VllmSampler:
    """Sends each response to the server that has the fewest in flight."""

    def __init__(
        self, weight_sync: VllmWeightSync | ServedModel, stop: StopRule, max_rows: int
    ) -> None:
        self._weight_sync = weight_sync
        self._pool = weight_sync.pool
        self._stop = stop
        self._max_rows = max_rows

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
        stop = limits.applied_to(self._stop)
        self._weight_sync.confirm()
        waiting = deque(responses)
        in_flight: dict[Future[_Completion], tuple[Response, Server]] = {}
        num_ended = 0
        while on_progress(num_ended):
            if follow_ups is not None:
                is_idle = not (waiting or in_flight)
                waiting += follow_ups.poll(is_idle)
            if not (waiting or in_flight):
                return
            while waiting and len(in_flight) < self._max_rows:
                load = Counter(server.url for _, server in in_flight.values())
                server = min(self._pool.servers, key=lambda server: load[server.url])
                response = waiting.popleft()
                request = partial(self._request, server, response, temperature, limits)
                future = in_background(partial(self._pool.with_retries, server, request))
                in_flight[future] = (response, server)
            for future in wait(in_flight, _POLL_SECONDS, FIRST_COMPLETED).done:
                response, server = in_flight.pop(future)
                self._fill_in(response, server, future.result(), stop)
                num_ended += 1

    def _request(
        self, server: Server, response: Response, temperature: float, limits: Limits
    ) -> _Completion:
        # They only save the server work: our own rule cuts a response at any of the others.
        strings = list(filter(None, self._stop.strings_for(response)))
        completions = server.complete(
            self._weight_sync.model_name(server),
            [response.context],
            temperature=temperature,
            top_p=limits.truncation.top_p,
            top_k=limits.truncation.top_k or 0,
            seed=response.next_seed,
            max_tokens=limits.applied_to(self._stop).room(response),
            stop_token_ids=sorted(self._stop.eos_ids),
            stop=strings[: server.settings["VLLM_MAX_STOP_STRINGS"]],
            logprobs=0,
        )
        tokens, logprobs = completions[0]
        return tokens, logprobs["token_logprobs"]

    def _fill_in(
        self, response: Response, server: Server, completion: _Completion, stop: StopRule
    ) -> None:
        """Copy the tokens. Our own rule says where and why the response ends."""
        tokens, logprobs = completion
        for token, logprob in zip(tokens, logprobs, strict=True):
            stop.extend(response, token, math.nan if logprob is None else logprob)
        if response.ending is None:
            needed = len(response.prompt) + stop.limit(response)
            raise RunError(
                f"{server.url} ended a response after {len(tokens)} tokens, for no reason of "
                f"ours. Start it with --generation-config vllm and a --max-model-len of {needed} "
                "or more."
            )
