"""Records come back from their bytes as they were."""

from dataclasses import dataclass

import pytest
import torch

from rlhf.classic.situation import Decision, Situation
from rlhf.data.episode import Episode, Score
from rlhf.utils import wire

RECORDS = [
    Episode([5] * 40, [False, True] * 20, [-0.1] * 20, score=Score(0.3, turn_rewards=[(3, 0.5)])),
    Decision(Situation((0.1, 2.0), "", (), (True, False)), 0, distribution=[0.0, -torch.inf]),
    [-(2**62), *range(20)],
    [1, 1.0, True, None, "1"] * 8,
    {1: "é\ud800", ("a", 2): b"", "list": ["tensor", "0"], "bytes": b"\x00\xff"},
    [[], (), {}],
]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_a_record_keeps_its_values_and_their_types(record):
    assert repr(wire.decode(wire.encode(record))) == repr(record)


def test_tensors_keep_their_dtype_and_shape_even_if_they_share_memory():
    grid = torch.arange(6).view(2, 3)
    tensors = [grid, grid.T, grid[:0], grid.bfloat16(), grid > 2, grid.sum()]
    torch.testing.assert_close(wire.decode(wire.encode(tensors)), tensors, rtol=0, atol=0)


def test_an_episode_takes_thirteen_bytes_a_token():
    episode = Episode([150_000] * 10_000, [True] * 10_000, [-1 / 3] * 10_000)
    assert len(wire.encode(episode)) < 13 * 10_000 + 1000


def test_a_class_from_outside_the_package_is_refused():
    @dataclass
    class Foreign:
        value: int

    with pytest.raises(TypeError, match="Foreign"):
        wire.encode([Foreign(1)])
