"""One family of each kind, through the checks that `tests.family_sweep` runs on all of them."""

import pytest

from tests.family_sweep import CHECKS, table
from tests.helpers.family_checks import FamilyChecks

KINDS = {
    "gpt2": "dense, with transposed layers and a tied head",
    "glm4_moe": "routed and shared experts",
    "gpt_oss": "transposed experts, and attention sinks",
    "gemma4": "multimodal",
    "llama4": "nested in its own way, with no classifier class",
    "falcon_mamba": "state-space layers alone",
    "nemotron_h": "state-space layers among attention",
    "qwen3_5": "linear attention, in a multimodal class",
    "phi3_longrope": "frequencies that change with the length",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_a_family_agrees_with_stock_transformers_before_and_after_export(family, tmp_path):
    checks = FamilyChecks(family, tmp_path)
    for name in CHECKS:
        getattr(checks, name)()


def test_the_table_groups_the_families_that_fare_alike():
    good = ("yes", "yes", "yes", "yes", "packed")
    text = table({"a": good, "b": ("refused",) * 4 + ("",), "c": good, "d": None})
    assert "3 tiny checkpoints" in text
    assert "| a, c | yes | yes | yes | yes | packed |" in text
    assert text.endswith("cannot make them tiny: d.\n")
