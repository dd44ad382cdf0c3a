"""A teacher on a vLLM server, which is asked for the log-probabilities of prompts."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.vllm.client import PLAIN_SAMPLING, Refused, Server, ServerPool, Unavailable
from rlhf.models.teacher import Ends

_TOKENS_PER_REQUEST = 2**16
_IDS_PER_DECODING = 4096
_ROUNDING = 1e-3
_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
_TURN_END_TOKENS = 3  # A template may put a line break or two after its end of turn.


class ServedTeacher:
    """A model that a server lists. Making one checks it, and uses no collective.

    Attributes:
        name: The name that the server lists.
        context: The most tokens that it can score, if the server says.
        fingerprint: Tells the model by its name and the server's path for it. No server shows its
            weights.
        num_ids: The size of the policy's vocabulary.
        ends: The tokens that end a response, if `learn_ends` has found that the two differ.
    """

    def __init__(
        self,
        server: Server,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        retries: int,
        world: World,
    ) -> None:
        self.name = name
        self._server = server
        self._world = world
        self.num_ids = max(tokenizer.get_vocab().values()) + 1
        self.ends: Ends | None = None
        self._special_ids = set(tokenizer.all_special_ids)
        self._pool = ServerPool([server], retries, lambda *_: self._check_unchanged(), world)
        try:
            self.fingerprint, self.context = self._describe()
            self._check_vocabulary(tokenizer)
            self._request([[0, 1, 2]])
        except Unavailable as error:
            raise UserError(f"{error}. Start vLLM first, or correct teacher.url.") from None

    def learn_ends(self, policy_eos: frozenset[int], stop_ids: frozenset[int]) -> None:
        """Find the teacher's EOS tokens. No route lists them, so it is made to write candidates."""
        eos_ids: set[int] = set()
        self._pool.on_each(lambda _: eos_ids.update(self._find_eos_ids(stop_ids)))
        self.ends = Ends.between(policy_eos, stop_ids, frozenset(eos_ids))

    def _find_eos_ids(self, stop_ids: frozenset[int]) -> Iterator[int]:
        candidates = self._special_ids | stop_ids
        body = {"model": self.name, "messages": _EXCHANGE, "add_generation_prompt": False}
        try:
            with suppress(Refused):  # A base model has no chat template.
                tokens = self._server.call("/tokenize", body)["tokens"]
                candidates.update(tokens[-_TURN_END_TOKENS:])
            body = PLAIN_SAMPLING | {"model": self.name, "prompt": [[0]], "ignore_eos": False}
            for token in sorted(candidates):
                settings = {"allowed_token_ids": [token], "max_tokens": 2}
                (choice,) = self._server.call("/v1/completions", body | settings)["choices"]
                if choice["finish_reason"] == "stop":
                    yield token
        except (LookupError, TypeError, ValueError):
            raise Unavailable(f"{self._server.url} did not show where its model stops") from None

    def logprobs(self, episodes: list[Episode]) -> list[list[float]]:
        """Return those of each of this rank's responses, with 0 where there is no action.

        Every rank must call this.
        """
        scored: list[list[float]] = []
        with self._world.propagate_errors():
            for part in _split(episodes):
                scored += self._score(part)
        return scored

    def _score(self, episodes: list[Episode]) -> list[list[float]]:
        own_ends = self.ends.either if self.ends else ()
        sequences = [
            [token if token in own_ends else min(token, self.num_ids - 1) for token in sequence]
            for episode in episodes
            for sequence in episode.sequences
        ]
        answers: deque[list[float]] = deque()
        self._pool.on_each(lambda _: answers.extend(self._request(sequences)))
        responses = []
        for episode in episodes:
            logprobs = [0.0] * len(episode.tokens)
            for positions in episode.sequence_positions or [list(range(len(episode.tokens)))]:
                for position, logprob in zip(positions[1:], answers.popleft(), strict=True):
                    if episode.actions[position]:
                        logprobs[position] = logprob
            responses.append(logprobs[episode.start :])
        return responses

    def _request(self, sequences: list[list[int]]) -> list[list[float]]:
        """Return for each sequence the log-probabilities of all its tokens but the first."""
        # vLLM samples at least one token, which is dropped.
        settings = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        choices = self._server.choices(sequences, settings | {"model": self.name})
        try:
            answers = [
                _own_logprobs(tokens, choice["prompt_logprobs"])
                for tokens, choice in zip(sequences, choices, strict=True)
            ]
        except (LookupError, TypeError, ValueError):
            raise Unavailable(
                f"{self._server.url} gave no prompt_logprobs: {str(choices)[:200]}"
            ) from None
        if not all(logprob <= _ROUNDING for answer in answers for logprob in answer):
            raise UserError(
                f"{self._server.url} gave prompt_logprobs that are positive or not numbers. Start "
                "it with a --logprobs-mode that ends in logprobs, and a --dtype that suits the "
                "model."
            )
        return answers

    def _describe(self) -> tuple[str, int | None]:
        """Return the fingerprint and the context."""
        models = {model.get("id"): model for model in self._server.models()}
        if self.name not in models:
            raise UserError(
                f"{self._server.url} does not serve teacher.name={self.name}. Set it to one of: "
                f"{', '.join(map(str, models))}."
            )
        model = models[self.name]
        base = models.get(model.get("parent"), model)  # an adapter has its base's context
        max_length = base.get("max_model_len")
        context = max_length - 1 if max_length else None
        return f"served:{self.name}:{model.get('root')}", context

    def _check_unchanged(self) -> None:
        fingerprint, _ = self._describe()
        if fingerprint != self.fingerprint:
            raise UserError(
                f"{self._server.url} now serves another model as {self.name}. Start it on the "
                "teacher again, then repeat the command."
            )

    def _check_vocabulary(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Have the server decode every id that the policy's tokenizer has."""
        all_ids = sorted(tokenizer.get_vocab().values())
        size = min(self.context or _IDS_PER_DECODING, _IDS_PER_DECODING)
        for start in range(0, len(all_ids), size):
            ids = all_ids[start : start + size]
            reply = self._server.call("/detokenize", {"model": self.name, "tokens": ids})
            if not (isinstance(reply, dict) and isinstance(reply.get("prompt"), str)):
                raise Unavailable(f"{self._server.url} gave no text for /detokenize")
            # Releases of transformers differ in the spaces that they tidy away.
            if "".join(reply["prompt"].split()) != "".join(tokenizer.decode(ids).split()):
                raise UserError(
                    f"teacher.name={self.name} has another vocabulary than the policy: "
                    f"{self._server.url} reads the ids from {ids[0]} to {ids[-1]} as other text. "
                    "Choose a teacher with the same tokenizer."
                )


def _own_logprobs(tokens: list[int], entries: list[Any]) -> list[float]:
    """Each position but the first has an entry that maps ids, as text, to their scores."""
    pairs = zip(tokens[1:], entries[1:], strict=True)
    return [float(entry[str(token)]["logprob"]) for token, entry in pairs]


def _split(episodes: list[Episode]) -> Iterator[list[Episode]]:
    """Yield the episodes of each request, so that no answer is very large."""
    part: list[Episode] = []
    num_tokens = 0
    for episode in episodes:
        size = sum(map(len, episode.sequences))
        if part and num_tokens + size > _TOKENS_PER_REQUEST:
            yield part
            part = []
            num_tokens = 0
        part.append(episode)
        num_tokens += size
    if part:
        yield part
