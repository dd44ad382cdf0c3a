"""QLoRA, and checkpoints that are already quantised."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlhf.errors import UserError
from rlhf.models.adapters.quantization import packed_layers
from rlhf.models.loading.pretrained import LoadOptions, Pretrained
from tests.helpers import tiny
from tests.helpers.adapters import (
    GRPO,
    LORA,
    PROBE,
    assert_same_logits,
    edit_config,
    edit_tensors,
    load,
    load_declared,
    load_stock_adapter,
    logits_of,
)
from tests.helpers.families import save_family
from tests.helpers.running import policy_of

bitsandbytes = pytest.importorskip("bitsandbytes")

NF4 = "model.quantization=nf4"
PACKED = LoadOptions(nf4=True, keeps_4_bits=True)
# The kernels want rows that are whole blocks of 64 numbers.
WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def no_repacking(monkeypatch):
    """On some CPUs the stock layer, which is our yardstick, would round its inputs to bf16."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family("qwen2", tmp_path_factory.mktemp("base"), **WIDTHS)


def stock_nf4():
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )


def save_quantized(base, folder, settings):
    model = load_declared(base, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return model


def test_4_bit_layers_give_the_stock_logits_in_about_a_quarter_of_the_bytes(base):
    model = load(base, PACKED)
    assert_same_logits(model, load_declared(base, quantization_config=stock_nf4()))
    layers = packed_layers(model).values()
    assert len(layers) == 14
    assert sum(layer.packed.nbytes for layer in layers) < 0.27 * sum(
        2 * layer.weight.numel() for layer in layers
    )


def test_a_pass_without_gradients_does_not_cut_off_later_ones(base, monkeypatch):
    """With AVX512-BF16, the stock layer would repack its weight for a kernel without a backward."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    gradients = []
    for model in (load(base, PACKED), load(base, LoadOptions(nf4=True))):
        logits_of(model)
        model(input_ids=PROBE).logits.square().mean().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients)


def test_a_vision_tower_and_the_head_are_not_quantised(tmp_path):
    model = load(save_family("mistral3", tmp_path, **WIDTHS), PACKED)
    assert all(".language_model.layers." in path for path in packed_layers(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], ["model.lora.dora=true"], ["rollout.max_staleness=1"], ["model.precision=bf16"]]
)
def test_qlora_samples_what_it_trains_and_resumes_exactly(runs, base, options):
    settings = [f"model.name={base}", *GRPO, *LORA, NF4, "kl.coef=0.01", "eval.every=0", *options]
    whole = runs.train(*settings, "run.steps=3")
    runs.train(*settings, name="parts")
    if options != ["rollout.max_staleness=1"]:
        whole.assert_identical(runs.train(*settings, "run.steps=3", name="parts"))
        limit = 0.03 if options == ["model.precision=bf16"] else 1e-4
        assert max(whole.column("policy/logprob_gap")) < limit
    assert whole.column("kl/ref")[-1] != 0


@pytest.mark.slow
def test_a_qlora_export_says_how_to_round_its_base_and_trains_on(runs, base):
    first = runs.train(f"model.name={base}", *GRPO, *LORA, NF4).path / "final"
    settings = json.loads((first / "quantization_config.json").read_text())
    settings = transformers.BitsAndBytesConfig.from_dict(settings)
    stock = load_stock_adapter(first, quantization_config=settings)
    assert_same_logits(load(first), stock)
    assert not packed_layers(load(first))
    assert_same_logits(load(first, PACKED), stock)

    # With no step taken, the second run's merged export is the first run's model.
    second = runs.train(f"model.name={first}", *GRPO, *LORA, NF4, "optim.lr=0")
    assert_same_logits(load_declared(second.path / "final"), stock)


@pytest.mark.slow
def test_a_separate_critic_is_quantised_too(runs, base):
    with runs.trainer(f"model.name={base}", *LORA, NF4, "critic.kind=separate") as trainer:
        assert packed_layers(trainer.updater.policy.critic.module)
        trainer.run()


@pytest.mark.slow
def test_a_4_bit_checkpoint_stays_packed_under_an_adapter(runs, base, tmp_path):
    stock = save_quantized(base, tmp_path / "packed", stock_nf4())
    assert_same_logits(load(tmp_path / "packed"), stock)
    with runs.trainer(f"model.name={tmp_path / 'packed'}", *GRPO, *LORA, name="run") as trainer:
        assert packed_layers(policy_of(trainer))
        trainer.run()
    final = tmp_path / "run" / "final"
    assert_same_logits(load(final), load_stock_adapter(final))


@pytest.mark.slow
def test_a_4_bit_reward_model_stays_packed(runs, tmp_path):
    plain = tiny.save_classifier(tmp_path / "plain", **WIDTHS)
    stock = save_quantized(plain, tmp_path / "packed", stock_nf4())
    run = runs.train(f"reward.model={tmp_path / 'packed'}", "run.steps=1", "eval.every=0")
    assert "widened" not in run.output
    for sample in run.samples:
        tokens = tiny.make_tokenizer()(sample["prompt"] + sample["response"], return_tensors="pt")
        assert sample["reward"] == pytest.approx(stock(**tokens).logits.item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_training_all_weights_widens_a_quantised_checkpoint(runs, base, tmp_path, bits):
    settings = stock_nf4() if bits == 4 else transformers.BitsAndBytesConfig(load_in_8bit=True)
    save_quantized(base, tmp_path / "packed", settings)
    run = runs.train(f"model.name={tmp_path / 'packed'}", *GRPO, "optim.lr=0")
    assert "widened to float32" in run.output
    exported = load_declared(run.path / "final")
    assert not hasattr(exported.config, "quantization_config")
    original = logits_of(load_declared(base))
    assert (logits_of(exported) - original).norm() < (0.5 if bits == 4 else 0.05) * original.norm()


def test_an_fp8_checkpoint_is_widened_with_its_scales(tmp_path, caplog):
    save_family("llama", tmp_path, **WIDTHS)
    expected = load_declared(tmp_path)
    tensors = {
        name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full(
            [size // 32 for size in tensors[name].shape], 0.25
        )
        expected.get_parameter(name).data = tensors[name].float() / 4
    edit_tensors(tmp_path, tensors)
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    assert_same_logits(load(tmp_path), expected)
    assert "quantised with fp8" in caplog.text


@pytest.mark.slow
def test_an_mxfp4_checkpoint_trains_and_exports_plain_experts(runs, tmp_path):
    folder = tmp_path / "packed"
    save_family("gpt_oss", folder, intermediate_size=32, num_hidden_layers=2)
    changes = {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if stack.ndim == 3:
            rows = (len(stack), stack.shape[2], stack.shape[1] // 32)
            changes[name] = None
            changes[f"{name}_blocks"] = torch.randint(256, (*rows, 16), dtype=torch.uint8)
            changes[f"{name}_scales"] = torch.full(rows, 122, dtype=torch.uint8)
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    stock = load_declared(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    run = runs.train(f"model.name={folder}", *GRPO, "optim.lr=0", "run.steps=1")
    assert_same_logits(load_declared(run.path / "final"), stock.float())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [("gptq", None, "gptq, which cannot be trained"), ("fp8", PACKED, "already quantised")],
)
def test_a_format_that_cannot_be_used_is_refused_before_loading(tmp_path, method, options, message):
    save_family("llama", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(UserError, match=message):
        Pretrained(str(tmp_path), "model.name", options=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([NF4], "Set model.lora.rank"),
        ([NF4, *LORA, "parallel.mode=fsdp2"], "cannot be sharded"),
        (["model.lora.dora=true"], "need an adapter"),
        ([*LORA, "model.lora.dora=true", "vllm.urls=[http://127.0.0.1:1]"], "vLLM cannot serve"),
    ],
)
def test_options_that_contradict_each_other_are_refused(runs, options, message):
    assert message in runs.refusal(*options)
