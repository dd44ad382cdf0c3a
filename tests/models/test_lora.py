"""What a LoRA run adapts, samples and exports."""

import pytest
import torch

from rlhf.config.schema import LoraConfig
from rlhf.errors import UserError
from rlhf.inference.sampler_model import LiveWeights, SamplerModel
from rlhf.models.adapters.lora import adapters_off, add_lora, find_targets
from rlhf.models.precision import Precision
from rlhf.models.weights import ModelWeights
from tests.helpers.adapters import (
    GRPO,
    LORA,
    assert_same_logits,
    load_stock_adapter,
    logits_of,
)
from tests.helpers.families import make_family, save_family

TIED_ENDS = "model.lora.modules_to_save=[lm_head]"


def adapted(family, changes=None, **settings):
    """Return a model whose adapters are random, and its weights."""
    model = make_family(family, **changes or {})
    weights = ModelWeights(model)
    add_lora(model, LoraConfig(rank=2, **settings), seed=0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model, weights


def targets_of(family, **settings):
    return find_targets(make_family(family), LoraConfig(rank=2, **settings))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text"])
def test_all_linear_includes_the_experts_and_no_router_that_is_more_than_a_product(family):
    targets = targets_of(family)
    assert {path.rpartition(".")[2] for path in targets.experts} == {"gate_up_proj", "down_proj"}
    assert not [path for path in targets.layers if path.endswith(("router", ".gate"))]


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llama4", "mistral3"])
def test_a_name_never_reaches_a_vision_tower(family):
    layers = targets_of(family, targets=["q_proj"]).layers
    assert len(layers) == 4
    assert all("language_model" in path for path in layers)


@pytest.mark.parametrize(
    ("names", "stacks", "num_layers"),
    [
        (["gate_proj", "up_proj"], {"gate_up_proj"}, 8),
        (["down_proj"], {"down_proj"}, 4),
        (["experts"], {"gate_up_proj", "down_proj"}, 0),
        (["shared_experts.down_proj"], set(), 3),
        (["model.layers.1.self_attn.q_proj"], set(), 1),
    ],
)
def test_names_select_layers_and_experts_by_the_end_of_their_path(names, stacks, num_layers):
    targets = targets_of("glm4_moe", targets=names)
    assert {path.rpartition(".")[2] for path in targets.experts} == stacks
    assert len(targets.layers) == num_layers


def test_experts_that_stay_frozen_are_mentioned(caplog):
    with caplog.at_level("INFO", "rlhf"):
        targets_of("mixtral", targets=["q_proj"])
    assert "leaves out the routed experts" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["w7"]}, r"no linear layer \['w7'\].*gate_up_proj"),
        ({"modules_to_save": ["head"]}, r"no module \['head'\].*lm_head"),
        ({"dora": True}, r"dora cannot adapt stacked experts.*\[k_proj,o_proj,q_proj,v_proj\]"),
    ],
)
def test_targets_that_cannot_be_had_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        targets_of("mixtral", **settings)


VARIANTS = [
    ("glm4_moe", {}),
    ("gpt_oss", {"rslora": True}),
    ("llama4_text", {}),
    ("qwen2", {"dora": True}),
    ("gpt2", {"dora": True, "modules_to_save": ["wte", "ln_f"]}),
    ("llama", {"modules_to_save": ["lm_head", "layers.0.mlp"]}),
]


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_the_sampler_has_every_adapter_and_the_reference_has_none(family, settings):
    model, weights = adapted(family, **settings)
    precision = Precision(torch.device("cpu"))
    sampler = SamplerModel(
        weights.new_skeleton(), LiveWeights(weights, precision).stream, precision
    )
    with sampler.loaded() as merged:
        assert_same_logits(merged, model)
    with adapters_off(model):
        assert_same_logits(model, make_family(family))
    assert (logits_of(model) - logits_of(make_family(family))).abs().max() > 0.1


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_a_bf16_sampler_has_every_adapter(family, settings):
    model, weights = adapted(family, **settings)
    precision = Precision(torch.device("cpu"), torch.bfloat16)
    sampler = SamplerModel(
        weights.new_skeleton(), LiveWeights(weights, precision).stream, precision
    )
    expected = logits_of(model)
    with sampler.loaded() as merged:
        error = (logits_of(merged) - expected).abs().median()
    assert error < 0.1 * (logits_of(make_family(family)) - expected).abs().median()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm4_moe", []),
        ("glm4_moe", ["model.lora.targets=[shared_experts.down_proj]"]),
        ("mixtral", ["parallel.mode=fsdp2", "model.activation_checkpointing=true"]),
        ("qwen2", ["model.lora.dora=true", "model.lora.rslora=true"]),
        ("qwen2", ["model.lora.dora=true", "parallel.mode=fsdp2"]),
        ("laguna", []),
        ("gemma2", [TIED_ENDS]),
        ("gemma3", [TIED_ENDS]),
    ],
)
def test_a_run_samples_what_it_trains_and_exports_what_peft_reads(
    runs, tmp_path, family, options, process_group
):
    base = save_family(family, tmp_path / "base")
    settings = [f"model.name={base}", *GRPO, *LORA, "run.steps=3", "kl.coef=0.01", *options]
    run = runs.train(*settings, name="run")
    assert max(run.column("policy/logprob_gap")) < 1e-4
    assert run.column("kl/ref")[0] == pytest.approx(0, abs=1e-6)

    exported = load_stock_adapter(run.path / "final")
    saved = {k: v for k, v in run.tensors().items() if k.startswith("weight/")}
    loaded = dict(exported.base_model.model.named_parameters(remove_duplicate=False))
    for name, weight in saved.items():
        assert loaded[name.removeprefix("weight/policy.")].equal(weight)
        assert ".lora_B." not in name or weight.any()
