"""What a rank is sent for episodes and scores, counted at torch's collectives."""

import json

import pytest

from scripts.benchmark import ragged
from tests.helpers import launching


@pytest.mark.slow
def test_a_rank_receives_no_more_when_the_other_has_more_tokens(tmp_path):
    ragged.prepare(tmp_path)

    def received_by_rank_one(first, rest):
        command = ["-m", "scripts.benchmark.ragged", tmp_path, 16, first, rest]
        output = launching.run_ranks(2, command)[1]
        return json.loads(output.splitlines()[-1])["received"]

    # As tensors, the further 2,500 tokens would be over 12 kB at the very least.
    assert received_by_rank_one(3000, 10) - received_by_rank_one(500, 10) < 200
    assert received_by_rank_one(200, 200) - received_by_rank_one(10, 10) < 500
