"""Adapters, 4-bit weights and optimisers on two ranks, against one process."""

import pytest
from safetensors.torch import load_file

from tests.helpers import launching
from tests.helpers.adapters import GRPO, LORA
from tests.helpers.families import save_family
from tests.helpers.running import Run, relative_error

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
TIED = {"tie_word_embeddings": True}
# A large epsilon keeps Adam from turning rounding into a step.
COMMON = [*GRPO, *LORA, "kl.coef=0.05", "optim.eps=1e-3", "eval.every=0"]


@pytest.mark.parametrize(
    ("family", "changes", "mode", "options", "tolerance"),
    [
        ("glm4_moe", TIED, "fsdp2", ["model.lora.modules_to_save=[lm_head,norm]"], 1e-4),
        # Muon orthogonalises in bf16, whose rounding depends on how a matrix is split.
        ("qwen2", {}, "fsdp2", ["model.lora.dora=true", "optim.name=muon", "run.steps=1"], 5e-3),
        ("qwen2", WIDE, "ddp", ["model.quantization=nf4", "optim.name=adamw_8bit"], 1e-4),
    ],
)
def test_two_ranks_export_what_one_does(runs, tmp_path, family, changes, mode, options, tolerance):
    if "model.quantization=nf4" in options:
        pytest.importorskip("bitsandbytes")
    base = save_family(family, tmp_path / "base", num_hidden_layers=2, **changes)
    options = [f"model.name={base}", *COMMON, *options]
    alone = runs.train(*options)
    arguments, path = runs.arguments(*options, f"parallel.mode={mode}")
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    assert max(Run(path).column("policy/logprob_gap")) < 1e-4
    found, expected = (
        load_file(run / "final/adapter_model.safetensors") for run in (path, alone.path)
    )
    ups = [name for name in expected if "lora_B" in name]
    assert relative_error(found, expected) < tolerance
    assert (
        relative_error({n: found[n] for n in ups}, {n: expected[n] for n in ups}) < 10 * tolerance
    )
