"""Recurrent and convolutional layers in a pack.

Such a layer, a mixer, reads its tokens in order, so it cannot be given a pack's single row. It is
run on each shared prefix alone, and then on all the remainders as a padded batch that starts from
the prefixes' states. Gradients flow through those states, so a prompt is still computed once.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.models.layouts.inputs import to_device
from rlhf.models.layouts.packing import Pack

# A shorter prefix is repeated in each sequence that has it, which costs less than a call.
_MIN_PREFIX = 8
# With a single token, a mixer would take its decoding path, which has no gradient.
_MIN_WIDTH = 2
# A batch of remainders ends where the next would be more than half padding.
_MIN_FILL = 0.5


@dataclass
class MixerState:
    """What a mixer takes for its cache. Unlike that, it never writes into a tensor.

    Each dictionary holds tensors (batch, ...) by the index that the mixer gives them.
    """

    conv: dict[int, Tensor] = field(default_factory=dict)
    recurrent: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, states: Sequence["MixerState"]) -> "MixerState":
        """Return a copy of the states as one batch."""
        conv = {key: torch.cat([each.conv[key] for each in states]) for key in states[0].conv}
        recurrent = {
            key: torch.cat([each.recurrent[key] for each in states]) for key in states[0].recurrent
        }
        return cls(conv, recurrent)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv.get(state_idx)

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Return the inputs (batch, channels, tokens), after those that came before them."""
        if state_idx in self.conv:
            inputs = torch.cat([self.conv[state_idx], inputs], -1)
        last_inputs = inputs[..., -conv_kernel_size:]
        self.conv[state_idx] = F.pad(last_inputs, (conv_kernel_size - last_inputs.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent.get(state_idx)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.recurrent[state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


class _Run(NamedTuple):
    """Tokens that a mixer reads in one row of one call."""

    tokens: list[int]  # their places in the pack
    parent: int | None  # the index of the call that leaves the state which they start from


class _Call(NamedTuple):
    """One call of a mixer."""

    tokens: Tensor  # (rows, width), places in the pack
    parents: list[int]  # for each row, the call whose state it starts from; empty for no state
    is_prefix: bool


class _Schedule:
    """The calls that run a mixer over a pack.

    Attributes:
        calls: In an order in which each comes after its parents.
        outputs: (N,), where each token of the pack lies among the calls' flattened outputs.
        num_runs: How often it has been run.
    """

    def __init__(self, pack: Pack) -> None:
        prefixes, remainders = _split_into_runs(pack)
        batches = [[prefix] for prefix in prefixes] + _batch_by_length(remainders)
        device = pack.tokens.device
        self.calls = []
        self.num_runs = 0
        outputs = [0] * pack.tokens.shape[1]
        offset = 0
        for index, batch in enumerate(batches):
            width = max(len(batch[0].tokens), _MIN_WIDTH)
            for run in batch:
                for column, token in enumerate(run.tokens):
                    outputs[token] = offset + column
                offset += width
            # Padding comes last in a row, so no token that counts ever sees it.
            tokens = [run.tokens + [0] * (width - len(run.tokens)) for run in batch]
            parents = [run.parent for run in batch if run.parent is not None]
            self.calls.append(_Call(to_device(tokens, device), parents, index < len(prefixes)))
        self.outputs = to_device(outputs, device)

    def run(self, mixer: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Return the mixer's output for the pack's states. Both are (1, N, hidden)."""
        self.num_runs += 1
        states: list[MixerState] = []
        outputs = []
        for call in self.calls:
            state = None
            if call.parents:
                state = MixerState.concatenate([states[parent] for parent in call.parents])
            if call.is_prefix:
                state = state or MixerState()
                states.append(state)
            inputs = hidden[0].index_select(0, call.tokens.flatten())
            output = mixer(inputs.unflatten(0, call.tokens.shape), cache=state)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.outputs)[None]


def _split_into_runs(pack: Pack) -> tuple[list[_Run], list[_Run]]:
    """Return the runs that others go on from, and those that end a branch of the pack's tree."""
    branching = {segment.ancestors[-1] for segment in pack.segments if segment.ancestors}
    prefixes: list[_Run] = []
    remainders: list[_Run] = []
    unread: dict[int, _Run] = {}  # what the children of each segment must begin with
    for index, segment in enumerate(pack.segments):
        start = unread[segment.ancestors[-1]] if segment.ancestors else _Run([], None)
        run = _Run([*start.tokens, *segment.tokens], start.parent)
        if index not in branching:
            remainders.append(run)
        elif len(run.tokens) < _MIN_PREFIX:
            unread[index] = run
        else:
            unread[index] = _Run([], len(prefixes))
            prefixes.append(run)
    return prefixes, remainders


def _batch_by_length(runs: list[_Run]) -> list[list[_Run]]:
    """Group runs of similar length, longest first. In a batch all have a parent, or none has."""
    batches_by_kind: dict[bool, list[list[_Run]]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: len(run.tokens), reverse=True):
        batches = batches_by_kind[run.parent is None]
        if not batches or len(run.tokens) < _MIN_FILL * len(batches[-1][0].tokens):
            batches.append([])
        batches[-1].append(run)
    return [batch for batches in batches_by_kind.values() for batch in batches]


# All the layers of a pass share a pack's schedule.
_SCHEDULES: WeakKeyDictionary[Pack, _Schedule] = WeakKeyDictionary()


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that have a convolution of their own, and keep a state in the cache."""
    return [
        module
        for module in model.modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
        and "cache" in inspect.signature(type(module).forward).parameters
    ]


def route_mixers_through_packs(model: nn.Module) -> None:
    """Have each mixer heed the pack that is passed to the model as its `layout`."""
    for mixer in find_mixers(model):
        mixer.forward = functools.partial(_forward, mixer)


def _forward(
    mixer: nn.Module, hidden_states: Tensor, *args: Any, layout: Pack | None = None, **kwargs: Any
) -> Tensor:
    own_forward = functools.partial(type(mixer).forward, mixer)
    if layout is None:
        return own_forward(hidden_states, *args, **kwargs)
    if layout not in _SCHEDULES:
        _SCHEDULES[layout] = _Schedule(layout)
    return _SCHEDULES[layout].run(own_forward, hidden_states)


def mixers_run_on(pack: Pack) -> int:
    """Count the mixers that the pack has reached. Some families do not pass it on to them."""
    return _SCHEDULES[pack].num_runs if pack in _SCHEDULES else 0


def continues_from_state(mixer: nn.Module, hidden: Tensor) -> bool:
    """Whether a mixer reads its recurrent state before several tokens. Mamba 1 starts anew."""
    state = MixerState()
    mixer(hidden, cache=state)
    if not state.recurrent:
        return True
    # A faint state could hide within the tolerance of a comparison, which a NaN cannot.
    state.recurrent = {key: value * torch.nan for key, value in state.recurrent.items()}
    return bool(mixer(hidden, cache=state).isnan().any())
