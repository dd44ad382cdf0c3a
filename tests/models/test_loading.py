"""Loading gives what stock transformers and peft give, and accounts for every weight."""

import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlhf.errors import UserError
from rlhf.models.loading.pretrained import LoadOptions, Pretrained
from rlhf.models.structure import has_tied_head
from tests.helpers import tiny
from tests.helpers.adapters import (
    GRPO,
    assert_same_logits,
    edit_config,
    edit_tensors,
    load,
    load_declared,
    logits_of,
    save_stock_adapter,
)
from tests.helpers.families import VOCABULARY, save_family

ADDED = torch.tensor([[5, VOCABULARY, 9, VOCABULARY + 1, 7]])


@pytest.fixture
def base(tmp_path):
    return save_family("llama", tmp_path / "base")


def with_added_tokens(base, folder, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<plan>", "</plan>"])
    tokenizer.save_pretrained(folder)
    model = load_declared(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return save_stock_adapter(model, folder, **{"target_modules": ["q_proj"]} | settings)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [VOCABULARY, VOCABULARY + 1]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_brings_its_added_tokens(tmp_path, tied, settings):
    base = save_family("llama", tmp_path / "base", tie_word_embeddings=tied)
    adapted = with_added_tokens(base, tmp_path / "adapter", **settings)
    source = Pretrained(str(tmp_path / "adapter"), "model.name")
    assert len(source.tokenizer()) == source.vocabulary_size == VOCABULARY + 2
    model, fingerprint = source.load(source.policy_class, "model")
    assert_same_logits(model, adapted, ADDED)
    assert model.config.tie_word_embeddings == has_tied_head(model)
    assert source.load(source.policy_class, "model").fingerprint == fingerprint


def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path):
    base = load_declared(save_family("llama", tmp_path / "base", tie_word_embeddings=True))
    adapted = save_stock_adapter(base, tmp_path / "adapter", target_modules=["lm_head"])
    assert_same_logits(load(tmp_path / "adapter"), adapted)


@pytest.mark.slow
def test_a_run_from_an_adapter_with_added_tokens_exports_them(runs, tmp_path):
    base = save_family("llama", tmp_path / "base", tie_word_embeddings=True)
    folder = tmp_path / "adapter"
    adapted = with_added_tokens(base, folder, modules_to_save=["embed_tokens", "lm_head"])
    final = runs.train(f"model.name={folder}", *GRPO, "optim.lr=0").path / "final"
    assert_same_logits(load_declared(final), adapted, ADDED)
    assert transformers.AutoTokenizer.from_pretrained(final).encode("<plan>") == [VOCABULARY]


@pytest.mark.slow
@pytest.mark.parametrize(
    "made_on", [transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM]
)
def test_an_adapter_for_either_class_of_a_multimodal_checkpoint_is_applied(tmp_path, made_on):
    base = save_family("qwen3_5", tmp_path / "base")
    targets = ["q_proj", "down_proj", "lm_head"]
    adapted = save_stock_adapter(
        made_on.from_pretrained(base), tmp_path / "adapter", target_modules=targets
    )
    model = load(tmp_path / "adapter")
    assert type(model) is type(load_declared(base))
    assert_same_logits(model, adapted)
    assert (logits_of(model) - logits_of(load(base))).abs().max() > 0.1


def test_an_adapter_on_experts_is_applied(tmp_path):
    base = load_declared(save_family("qwen3_moe", tmp_path / "base"))
    adapted = save_stock_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    assert_same_logits(load(tmp_path / "adapter"), adapted)


def rename_tensors(adapter, change):
    path = adapter / "adapter_model.safetensors"
    tensors = {change(name): value.clone() for name, value in load_file(path).items()}
    tensors.pop(None, None)
    save_file(tensors, path)


def test_layers_that_an_adapter_skips_are_named_and_stay_as_they_are(base, tmp_path, caplog):
    adapted = save_stock_adapter(load_declared(base), tmp_path / "a", target_modules=["q_proj"])
    rename_tensors(tmp_path / "a", lambda name: None if ".layers.1." in name else name)
    adapted.base_model.model.model.layers[1].self_attn.q_proj.set_scale("default", 0)
    assert_same_logits(load(tmp_path / "a"), adapted)
    assert "layers.1.self_attn.q_proj. They stay as they are" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name: name.replace(".layers.1.", ".blocks.1."), "has no place for .*blocks.1"),
        (lambda name: None if "lora_A" in name else name, "has no weights for .*lora_A"),
        (lambda name: None, "has no weights for"),
    ],
)
def test_an_adapter_that_fits_only_in_part_is_refused(base, tmp_path, change, message):
    save_stock_adapter(load_declared(base), tmp_path / "adapter", target_modules=["q_proj"])
    rename_tensors(tmp_path / "adapter", change)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "adapter")


def test_an_adapter_for_a_model_of_another_size_is_refused(base, tmp_path):
    save_stock_adapter(load_declared(base), tmp_path / "adapter", target_modules=["up_proj"])
    save_family("llama", base, intermediate_size=40)
    with pytest.raises(UserError, match=r"does not fit its base.*size mismatch"):
        load(tmp_path / "adapter")


def test_an_adapter_that_cannot_be_merged_is_refused(base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with warnings.catch_warnings(action="ignore"):
        peft.get_peft_model(load_declared(base), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="cannot be folded"):
        load(tmp_path / "adapter")


def test_a_weight_that_goes_unused_is_named(base, tmp_path, caplog):
    edit_tensors(tmp_path / "base", {"model.layers.0.mlp.up_proj.bias": torch.ones(48)})
    load(base)
    assert "does not use, such as model.layers.0.mlp.up_proj.bias" in caplog.text


def test_a_weight_of_another_shape_than_the_configs_is_refused(base, tmp_path):
    edit_config(tmp_path / "base", intermediate_size=40)
    with pytest.raises(UserError, match=r"down_proj.weight has the shape \(32, 48\), not"):
        load(base)


def test_a_head_that_differs_from_its_tied_embedding_is_kept_apart(tmp_path):
    base = save_family("llama", tmp_path, tie_word_embeddings=False)
    expected = load_declared(base)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same_logits(load(base), expected)


@pytest.mark.slow
def test_model_tokenizer_is_used_and_exported(runs, tmp_path):
    tiny.make_model().save_pretrained(tmp_path / "bare")
    assert "model.tokenizer" in runs.refusal(f"model.name={tmp_path / 'bare'}")
    tiny.make_tokenizer(chat=True).save_pretrained(tmp_path / "tokenizer")
    options = [f"model.name={tmp_path / 'bare'}", f"model.tokenizer={tmp_path / 'tokenizer'}"]
    final = runs.train(*options, "critic.kind=separate").path / "final"
    assert transformers.AutoTokenizer.from_pretrained(final).chat_template == tiny.CHAT_TEMPLATE


def test_a_tokenizer_with_tokens_that_the_model_lacks_is_refused(base, tmp_path):
    small = tiny.save_model(tmp_path / "small")
    with pytest.raises(UserError, match=r"has 262 tokens, but .* embeddings for 16"):
        Pretrained(small, "model.name", options=LoadOptions(tokenizer=base)).tokenizer()


def test_a_folder_has_no_revision(base):
    with pytest.raises(UserError, match=r"no model\.revision"):
        Pretrained(base, "model.name", options=LoadOptions(revision="v2"))


@pytest.mark.slow
def test_a_revision_is_loaded_and_an_exported_adapter_names_it(runs, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    snapshots = {}
    for seed, branch in enumerate(["main", "v2"]):
        commit = str(seed) * 40
        (repository / "refs" / branch).write_text(commit)
        snapshots[branch] = tiny.save_model(repository / "snapshots" / commit, seed=seed)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("rlhf.models.loading.pretrained.is_local", lambda name, key: True)

    options = ["model.name=lab/tiny", "model.revision=v2", "model.lora.rank=2", "optim.lr=0"]
    final = runs.train(*options, "critic.kind=separate").path / "final"
    assert json.loads((final / "adapter_config.json").read_text())["revision"] == "v2"
    assert_same_logits(load(final), load_declared(snapshots["v2"]), torch.tensor([[5, 6, 7]]))
