"""A step's written examples, of which each rank reads and runs only its share."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from rlhf.distributed.world import World
from rlhf.training.microbatches import MicrobatchRunner


class WrittenResponse(Protocol):
    @property
    def length(self) -> int:
        """The number of its actions."""


Response = TypeVar("Response", bound=WrittenResponse)
Response_co = TypeVar("Response_co", bound=WrittenResponse, covariant=True)


class SupervisedExample(Protocol[Response_co]):
    @property
    def responses(self) -> Sequence[Response_co]:
        """One demonstration, or the chosen and the rejected response."""

    @property
    def margin(self) -> float:
        """By how much the chosen response should win."""


@dataclass(frozen=True)
class SupervisedBatch(Generic[Response]):
    """N examples of K responses each, over all ranks.

    Attributes:
        responses: The ones that this rank runs.
        places: Where each of those lies among all N x K.
        lengths: (N, K), the number of each response's actions.
        margins: (N,).
    """

    responses: list[Response]
    places: list[int]
    lengths: Tensor
    margins: Tensor


def balance_examples(
    examples: Sequence[SupervisedExample[Response]],
    runner: MicrobatchRunner[Response],
    world: World,
) -> SupervisedBatch[Response]:
    """Make a batch of all ranks' examples, and even out their work. Every rank must call this."""
    local_lengths = [[response.length for response in example.responses] for example in examples]
    lengths = world.gather(local_lengths)
    margins = world.gather([example.margin for example in examples])
    first_place = sum(map(len, itertools.chain(*lengths[: world.rank])))

    responses = [response for example in examples for response in example.responses]
    destinations = runner.destinations(responses, list(range(len(responses))))
    outgoing = defaultdict(list)
    for row, response in enumerate(responses):
        outgoing[destinations[row]].append((first_place + row, response))
    received = list(itertools.chain(*world.exchange(outgoing)))
    return SupervisedBatch(
        responses=[response for _, response in received],
        places=[place for place, _ in received],
        lengths=torch.tensor(list(itertools.chain(*lengths)), dtype=torch.float64),
        margins=torch.tensor(list(itertools.chain(*margins))),
    )
