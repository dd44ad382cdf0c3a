"""One request for each response, to whichever server has the fewest."""

import math
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.errors import RunError
from rlhf.inference.sampling import FollowUps, Response, StopRule
from rlhf.inference.vllm.client import Server
from rlhf.inference.vllm.weight_sync import ServedWeights
from rlhf.utils.threads import in_background

_POLL_SECONDS = 0.02


@dataclass
class VllmSampler:
    weights: ServedWeights
    stop: StopRule
    max_rows: int

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: Callable[[int], bool],
        follow_ups: FollowUps | None = None,
    ) -> None:
        self.weights.confirm()
        waiting, done = deque(responses), 0
        flying: dict[Future[Any], tuple[Response, Server]] = {}
        while on_progress(done):
            waiting += follow_ups.poll(patience=not (waiting or flying)) if follow_ups else []
            if not (waiting or flying):
                return
            while waiting and len(flying) < self.max_rows:
                load = Counter(server.url for _, server in flying.values())
                server, response = (
                    min(self.weights.servers, key=lambda server: load[server.url]),
                    waiting.popleft(),
                )
                request = partial(self._request, server, response, temperature)
                flying[in_background(partial(self.weights.with_retries, server, request))] = (
                    response,
                    server,
                )
            for outcome in wait(flying, _POLL_SECONDS, FIRST_COMPLETED).done:
                self._fill(*flying.pop(outcome), *outcome.result())
                done += 1

    def _request(
        self, server: Server, response: Response, temperature: float
    ) -> tuple[list[int], list[float]]:
        ((tokens, logprobs),) = server.complete(
            self.weights.model_name(server),
            [response.prompt],
            temperature=temperature,
            seed=response.seed,
            max_tokens=self.stop.limit(response),
            stop_token_ids=sorted(self.stop.eos_ids),
            stop=list(self.stop.strings),
            logprobs=0,
        )
        return tokens, logprobs["token_logprobs"]

    def _fill(
        self, response: Response, server: Server, tokens: list[int], logprobs: list[float]
    ) -> None:
        """Our own rule says where and why the response ends."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if response.ending is None:
                self.stop.extend(response, token, math.nan if logprob is None else logprob)
        if response.ending is None:
            needed = len(response.prompt) + self.stop.limit(response)
            raise RunError(
                f"{server.url} ended a response after {len(tokens)} tokens, for no reason of ours. Start it with "
                f"--generation-config vllm and a --max-model-len of {needed} or more."
            )
