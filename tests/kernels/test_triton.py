"""Our Triton kernels: interpreted, compiled for each generation of cards, and on a real one."""

import pytest
import torch

from rlhf.kernels.cuda.logits import launch_options
from tests.helpers import launching
from tests.kernels import triton_cases

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_interpreted_they_and_their_gradients_are_within_1e_5_of_float64():
    output = launching.run(["-m", triton_cases.__name__], TRITON_INTERPRET="1")
    assert "151936" in output


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_card_they_and_their_gradients_are_within_1e_5_of_float64():
    triton_cases.check(torch.device("cuda"))


@pytest.mark.slow
@pytest.mark.parametrize(("card", "dtype"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
def test_they_compile(card, dtype, tmp_path, monkeypatch):
    from rlhf.kernels.cuda import triton_kernels as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = launch_options(151_936)
    types = {"scale": "fp32", "targets": "*i64", "tokens": "*i64", "output": f"*{dtype}"}
    types |= dict.fromkeys(constants, "constexpr")
    for kernel in (kernels.score, kernels.score_backward, kernels.draw):
        signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
        if kernel is kernels.draw:
            signature["logits"] = f"*{dtype}"
        own = {name: value for name, value in constants.items() if name in signature}
        built = triton.compile(
            triton.compiler.ASTSource(kernel, signature, own),
            triton.backends.compiler.GPUTarget("cuda", card, 32),
            {"num_warps": 8},
        )
        assert built.asm["cubin"]
        assert built.metadata.shared <= 48 * 1024  # what any card gives a block
