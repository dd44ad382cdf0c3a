"""A long segment attends as a short one does, without a mask of queries times keys."""

from unittest.mock import patch

import pytest
import torch

from rlhf.models.layouts.attention import AttentionSpec
from rlhf.models.layouts.packing import Pack
from tests.helpers.models import CPU

SEQUENCES = [[1] * 10 + [2] * 30, [1] * 10 + [3] * 20, [4] * 25]


def attend(by_span, window):
    """Return the output and its gradients, and the largest storage that was kept for those."""
    pack = Pack(SEQUENCES, CPU)
    torch.manual_seed(0)
    states = [torch.randn(1, heads, 85, 2, requires_grad=True) for heads in (4, 2, 2)]
    sizes = []

    def note_size(tensor):
        sizes.append(tensor.untyped_storage().nbytes() // tensor.element_size())
        return tensor

    function = pack.varlen.attend_by_span if by_span else pack.attend
    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
        output = function(AttentionSpec(0, 0.7, window, None), *states)
    return [output, *torch.autograd.grad(output.square().sum(), states)], max(sizes)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("by_span", [False, True])
def test_the_result_is_the_same_and_no_whole_mask_is_kept(by_span, window):
    expected, largest_with_mask = attend(by_span, window)
    with patch("rlhf.models.layouts.long_attention._MAX_MASK_CELLS", 0):
        found, largest = attend(by_span, window)
    torch.testing.assert_close(found, expected)
    assert largest < largest_with_mask == 30 * 40
