"""`rollout.carry_over`: a step does not wait for its longest responses, which go on in the next.

Sampling goes in rounds. In each, every open response gets the same number of further tokens, so
none is starved, and what has ended by then depends on no rank, batch or clock. A step takes its
oldest finished groups. A few prompts are started before their turn, so that one round is enough.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from rlhf.config.schema import RolloutConfig
from rlhf.core.prompts import Draws, PromptGroup, Prompts
from rlhf.data.episode import Ending
from rlhf.distributed.sharing import even_share
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.sampling import Response
from rlhf.utils import wire
from rlhf.utils.seeding import derive_seed

TENSOR_PREFIX = "carried/"
MOST_EARLY_BATCHES = 4
# A round is this many mean responses long. A shorter one has a fuller batch, and staler tokens.
_ROUND_IN_MEANS = 1.5
_MOST_ROUNDS = 8  # but long enough that a response reaches its limit in so many

_Key = tuple[int, int]  # a response's group, and its number in that


class _Draft(NamedTuple):
    """A response so far, without its prompt."""

    tokens: list[int]
    logprobs: list[float]
    kept_sets: list[bytes]
    ending: Ending | None


class _Started(NamedTuple):
    """What all ranks know of a group that has not been trained on."""

    draw: PromptGroup
    rounds: tuple[tuple[int, int], ...] = ()  # the policy's version and the tokens, of each


class Finished(NamedTuple):
    """The groups of one step.

    Attributes:
        responses: This rank's even share of their responses.
        versions: For each group, the version of the policy that drew the token at each position.
    """

    groups: list[PromptGroup]
    responses: list[Response]
    versions: dict[int, list[int]]
    metrics: dict[str, float]


@dataclass
class Backlog:
    """The groups that wait for a later step. Every rank must call each method.

    A step works on a `copy`, so that one which is interrupted leaves no trace. Checkpoints
    store the attributes by their names.

    Attributes:
        groups: The oldest first.
        lengths: Those of the responses that have ended.
        drafts: The responses that this rank happens to hold.
        early: Names the draws that were started before their batch came. They are as many as the
            groups that a step leaves.
        next_group: The number of the next group, unless its place in the data's order is higher.
        last_lengths: Those of the last step's responses, by group.
        sampling: The settings that the drafts were sampled with.
    """

    world: World
    groups: list[_Started] = field(default_factory=list)
    lengths: dict[_Key, int] = field(default_factory=dict)
    drafts: dict[_Key, _Draft] = field(default_factory=dict)
    early: frozenset[str] = frozenset()
    next_group: int = 0
    last_lengths: list[list[int]] = field(default_factory=list)
    sampling: list[Any] = field(default_factory=list)

    def copy(self) -> "Backlog":
        return replace(
            self, groups=list(self.groups), lengths=dict(self.lengths), drafts=dict(self.drafts)
        )

    def finish(
        self,
        batch: Sequence[PromptGroup],
        options: RolloutConfig,
        version: int,
        sample: Callable[[list[Response]], None],
    ) -> Finished:
        """Take a batch in, sample until as many groups have finished, and take those out."""
        sampling: list[Any] = [options.samples, options.max_new_tokens, options.temperature]
        sampling += [options.top_p, options.top_k, *options.stop]
        if sampling != self.sampling:  # Only the prompts are then of use.
            self.groups = [_Started(group.draw) for group in self.groups]
            self.lengths, self.drafts, self.last_lengths, self.sampling = {}, {}, [], sampling
        limit, numbers = options.max_new_tokens, range(options.samples)
        num_tokens, num_early = limit, 0
        # A resumed run that has turned the option off only uses up what it was left.
        if options.carry_over and self.last_lengths:
            num_tokens, num_early = _plan(self.last_lengths, limit)
        self._start(batch, min(num_early, MOST_EARLY_BATCHES * len(batch)))

        def is_finished(group: _Started) -> bool:
            return all((group.draw.group, number) in self.lengths for number in numbers)

        for index in itertools.count():
            # A further round only has to make up for a few groups.
            more = math.ceil(num_tokens / 2) if index else num_tokens
            self.groups = [
                each if is_finished(each) else _Started(each.draw, (*each.rounds, (version, more)))
                for each in self.groups
            ]
            self._sample_round(numbers, limit, sample)
            finished = list(filter(is_finished, self.groups))[: len(batch)]
            if len(finished) == len(batch):
                break

        draws = [group.draw for group in finished]
        responses = self._hand_out(list(itertools.product(draws, numbers)))
        self.last_lengths = [[self.lengths.pop((d.group, n)) for n in numbers] for d in draws]
        versions = {
            draw.group: [drawer for drawer, count in rounds for _ in range(count)][: max(lengths)]
            for (draw, rounds), lengths in zip(finished, self.last_lengths, strict=True)
        }
        self.groups = [group for group in self.groups if group.draw.group not in versions]
        num_carried = sum(len(draft.tokens) for draft in self.drafts.values())
        metrics = {
            "rollout/carried_groups": float(len(self.groups)),
            "rollout/carried_tokens": float(sum(self.world.gather(num_carried))),
        }
        return Finished(draws, list(responses.values()), versions, metrics)

    def _start(self, batch: Sequence[PromptGroup], num_early: int) -> None:
        """Add the draws of a batch that are new, and any that follow it up to `num_early`."""
        if not isinstance(batch, Draws):
            raise UserError(
                "With carry_over, collect starts a few prompts before their turn, so it needs each "
                "batch as Prompts.batches gives it. Choose among the rows before Prompts.load."
            )
        new = [draw for draw in batch if _name(draw) not in self.early]
        self.early -= set(map(_name, batch))
        later = (draw for draw in batch.following() if _name(draw) not in self.early)
        early = list(itertools.islice(later, max(num_early - len(self.early), 0)))
        self.early |= set(map(_name, early))
        for draw in new + early:
            # A loop may begin the order anew, while groups of the same numbers are still here.
            number = max(draw.group, self.next_group)
            self.groups.append(_Started(replace(draw, group=number)))
            self.next_group = number + 1

    def _sample_round(
        self, numbers: range, limit: int, sample: Callable[[list[Response]], None]
    ) -> None:
        """Take each open response to the end of its group's last round."""
        ends = {draw.group: sum(count for _, count in rounds) for draw, rounds in self.groups}
        # In this order, each rank gets about as many long responses as the others.
        draws = sorted((group.draw for group in self.groups), key=lambda draw: draw.seed)
        pairs = [(d, n) for d in draws for n in numbers if (d.group, n) not in self.lengths]
        if not pairs:
            return
        responses = self._hand_out(pairs)
        for (group, _), response in responses.items():
            response.limit = min(ends[group], limit)
        sample(list(responses.values()))
        ended = []
        for key, each in responses.items():
            is_paused = each.ending == "length" and len(each.tokens) == ends[key[0]] < limit
            ending = None if is_paused else each.ending
            self.drafts[key] = _Draft(each.tokens, each.logprobs, each.kept_sets, ending)
            if not is_paused:
                ended.append((*key, len(each.tokens)))
        for group, number, length in itertools.chain(*self.world.gather(ended)):
            self.lengths[group, number] = length

    def _hand_out(self, pairs: list[tuple[PromptGroup, int]]) -> dict[_Key, Response]:
        """Take these responses out of `drafts`, and return this rank's even share of them."""
        world = self.world
        shares = [pairs[even_share(len(pairs), rank, world.size)] for rank in range(world.size)]
        outgoing: dict[int, list[tuple[_Key, _Draft]]] = defaultdict(list)
        for rank, share in enumerate(shares):
            for draw, number in share:
                if draft := self.drafts.pop((draw.group, number), None):
                    outgoing[rank].append(((draw.group, number), draft))
        drafts = dict(itertools.chain(*world.exchange(outgoing)))
        responses = {}
        for draw, number in shares[world.rank]:
            response = Response(draw.prompt.tokens, derive_seed(draw.seed, number))
            if draft := drafts.get((draw.group, number)):
                # These are copies, since an earlier backlog holds the draft too.
                response.tokens, response.logprobs = list(draft.tokens), list(draft.logprobs)
                response.kept_sets, response.ending = list(draft.kept_sets), draft.ending
            responses[draw.group, number] = response
        return responses

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Return what a checkpoint holds, which is the same on every rank."""
        world = self.world
        groups = [(draw.index, draw.group, draw.seed, rounds) for draw, rounds in self.groups]
        known = vars(self) | {"groups": groups, "early": sorted(self.early)}
        del known["world"], known["drafts"]
        own = wire.encode({key: tuple(draft) for key, draft in self.drafts.items()})
        by_rank = world.exchange(dict.fromkeys(range(world.size), own))
        parts = {f"drafts-{rank}": part for rank, part in enumerate(by_rank)}
        parts["groups"] = wire.encode(known)
        return ((TENSOR_PREFIX + name, wire.as_tensor(part)) for name, part in parts.items())

    @classmethod
    def load(cls, tensors: dict[str, Tensor], prompts: Prompts, world: World) -> "Backlog":
        """Undo `tensors`, on any number of ranks."""
        parts = {name: wire.decode(wire.as_bytes(tensor)) for name, tensor in tensors.items()}
        known = parts.pop(TENSOR_PREFIX + "groups")
        groups = [
            _Started(PromptGroup(prompts, *draw), rounds) for *draw, rounds in known["groups"]
        ]
        own = list(parts.values())[world.rank :: world.size]
        drafts = {key: _Draft(*draft) for part in own for key, draft in part.items()}
        known |= {"groups": groups, "drafts": drafts, "early": frozenset(known["early"])}
        return cls(world, **known)


def _plan(lengths: list[list[int]], limit: int) -> tuple[int, int]:
    """Return the tokens of a round, and the groups to start early, for groups of such lengths."""
    mean = fmean(itertools.chain(*lengths))
    num_tokens = min(math.ceil(max(_ROUND_IN_MEANS * mean, limit / _MOST_ROUNDS)), limit)
    # By Little's law, so many groups are open when a step ends. The root allows for chance.
    num_open = sum((max(group) - 1) // num_tokens for group in lengths)
    return num_tokens, math.ceil(num_open + math.sqrt(num_open))


def _name(draw: PromptGroup) -> str:
    return f"{draw.prompts.rows.fingerprint} {draw.seed}"
