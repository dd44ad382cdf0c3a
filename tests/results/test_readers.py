"""An export, loaded as its card says by the tools that loaded its base, is the evaluated model."""

import json
import os
import re
import shutil
import string
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlhf import train
from rlhf.__main__ import main
from rlhf.config.schema import LoraConfig
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.models.adapters.lora import add_lora
from rlhf.models.export import model_files
from rlhf.models.export.exporter import BaseFiles, Exporter
from rlhf.models.export.usage import Usage
from rlhf.models.loading.pretrained import LoadOptions, Pretrained
from rlhf.models.weights import ModelWeights
from tests.helpers import byte_models, families, tiny
from tests.helpers.adapters import edit_config, edit_tensors, load
from tests.helpers.running import Run

TURN = 257
QUESTIONS = ["one?", "two, then?", "three!"]


def read(file):
    return json.loads(file.read_bytes())


def edit(file, **changes):
    file.write_text(json.dumps(read(file) | changes))


def run_card(folder, **values):
    """Run the card's code with other values for its first variables, and return all of them."""
    (code,) = re.findall(r"^```python\n(.*?)^```$", (folder / "README.md").read_text(), re.M | re.S)
    for name, value in {"name": str(folder), **values}.items():
        line = f"{name} = {value!r}"
        code, count = re.subn(f"^{name} = .*", lambda _, line=line: line, code, count=1, flags=re.M)
        assert count == 1
    exec(code, variables := {})
    return variables


def exporter_of(name, rank=0, usage=None, options=None):
    """Return the exporter of a model that was never run, with a random adapter of some rank."""
    source = Pretrained(str(name), "model.name", options=options)
    auto_class = source.classifier_class if source.is_classifier else source.policy_class
    model = source.load(auto_class, "model").model
    weights = ModelWeights(model)
    lora = add_lora(model, LoraConfig(rank=rank), seed=0) if rank else None
    for path, weight in model.named_parameters():
        if "lora_B" in path:
            torch.nn.init.normal_(weight, std=0.1)
    return Exporter(
        weights, lora, source, source.tokenizer(), World("cpu"), usage or Usage()
    ), model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A base as the hub has them: in bf16, in the terms of transformers 4, and with quirks."""
    folder = tmp_path_factory.mktemp("base")
    template = byte_models.CHAT_TEMPLATE.replace("<end>", "<turn>")
    byte_models.save_byte_model(folder, byte_models.byte_tokenizer(template, special=["<turn>"]))
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(4, 4)}
    rounded = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    config = read(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 1e6, "torch_dtype": "bfloat16", "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer.model").write_bytes(b"stands for a SentencePiece file")
    sampling = {"temperature": 0.9, "top_k": 3, "repetition_penalty": 3.0}  # and no do_sample
    edit(folder / "generation_config.json", **sampling, _from_model_config=False)
    return folder


@pytest.fixture(scope="module")
def results(base, toy, tmp_path_factory):
    """For each form of result, its run and its folder."""
    folder = tmp_path_factory.mktemp("results")
    rows = tiny.write_rows(folder / "eval.jsonl", [{"prompt": text} for text in QUESTIONS])
    keys = [f"model.name={base}", f"data.eval_path={rows}", "eval.every=2", "checkpoint.every=1"]
    keys += ["data.template='Q: {prompt}'", "data.system_prompt='Be \"brief\".\n```'"]
    found = {}
    for kind, own in {"full": "optim.lr=1e-6", "lora": "model.lora.rank=2"}.items():
        assert train.main([*toy, *keys, own, f"run.dir={folder / kind}"]) == 0
        found[f"{kind} final"] = Run(folder / kind), folder / kind / "final"
    for name, (kind, *arguments) in {
        "full export": ["full"],
        "adapter export": ["lora"],
        "adapter of final": ["lora/final"],
        "merged export": ["lora", "--merge"],
    }.items():
        assert main(["export", str(folder / kind), str(folder / name), *arguments]) == 0
        found[name] = Run(folder / kind.partition("/")[0]), folder / name
    return found


WHOLE = ["full final", "full export", "merged export"]
ALL = [*WHOLE, "lora final", "adapter export", "adapter of final"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ALL)
def test_the_cards_code_gives_the_responses_that_were_evaluated(results, form):
    run, folder = results[form]
    logged = [row for row in run.samples if row["step"] == 2 and row["split"] == "eval"]
    assert len(logged) == len(QUESTIONS)
    for question, row in zip(QUESTIONS, logged, strict=True):
        variables = run_card(folder, question=question)
        assert variables["response"] == row["response"]
    assert variables["model"].generation_config.eos_token_id == [byte_models.END, TURN]


@pytest.mark.slow
@pytest.mark.parametrize("form", ALL)
def test_the_bases_tokenizer_files_are_kept_and_its_sampling_settings_are_not(base, results, form):
    _, folder = results[form]
    for file in ("tokenizer.model", "tokenizer.json", "tokenizer_config.json"):
        assert (folder / file).read_bytes() == (base / file).read_bytes()
    expected = {"eos_token_id": [byte_models.END, TURN], "do_sample": False}
    assert read(folder / "generation_config.json") == expected


def test_an_adapter_splits_text_as_its_base_did_whatever_class_that_declares(tmp_path):
    base = Path(tiny.save_model(tmp_path / "base", "granite"))
    edit(base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    exporter_of(base, rank=2)[0].export(tmp_path / "out")
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", base))
    assert ours("a b c").input_ids == theirs("a b c").input_ids


@pytest.mark.slow
@pytest.mark.parametrize("form", WHOLE)
def test_the_bases_config_keys_and_unused_weights_are_kept(base, results, form):
    _, folder = results[form]
    dtypes = {"dtype": "float32", "torch_dtype": "float32"}
    assert read(folder / "config.json") == read(base / "config.json") | dtypes
    assert load_file(folder / "model.safetensors")["mtp.fc.weight"].equal(torch.ones(4, 4))


@pytest.mark.slow
def test_a_small_update_survives_by_default_and_a_rounding_says_what_it_keeps(
    base, results, command, tmp_path
):
    run, folder = results["full export"]
    tokens = torch.randint(256, (8, 24), generator=torch.Generator().manual_seed(0))

    def logprobs(model):
        return model(tokens).logits.double().log_softmax(-1).flatten()

    start = logprobs(load(base))
    change = logprobs(load(run.path / "final")) - start
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert ((logprobs(plain) - start) @ change / (change @ change)).item() == pytest.approx(1)
    assert "within 0 of the trained model's" in (folder / "README.md").read_text()
    said = command("export", run.path, tmp_path / "rounded", "--dtype", "bfloat16")
    assert int(re.search(r"The rounding keeps (-?\d+)%", said)[1]) < 20


@pytest.mark.slow
def test_an_export_that_is_another_model_is_not_kept(results, command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        BaseFiles, "restore_config", lambda self, folder: edit_config(folder, rms_norm_eps=0.1)
    )
    said = command("export", results["full final"][1], tmp_path / "out", status=1)
    assert "from the trained model's, so it was not kept" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_export_fills_the_folder_that_the_user_stands_in(results, command, tmp_path):
    (tmp_path / "lost+found").mkdir()  # as on a mounted volume
    command("export", results["full final"][1], ".")
    assert {"lost+found", "model.safetensors", "README.md"} <= set(os.listdir("."))


@pytest.mark.slow
def test_a_whole_final_is_exported_when_the_last_checkpoint_is_damaged(results, command, tmp_path):
    run = Run(Path(shutil.copytree(results["full final"][0].path, tmp_path / "run")))
    os.truncate(next(run.checkpoints[-1].glob("*.safetensors")), 100)
    command("export", run.path, tmp_path / "out")
    assert read(tmp_path / "out/rlhf.json")["step"] == 2


@pytest.mark.slow
def test_an_adapter_is_not_laid_over_a_base_that_has_changed(runs, command):
    base = Path(tiny.save_model(runs.folder / "base"))
    final = runs.train(f"model.name={base}", "model.lora.rank=2").path / "final"
    old = base.rename(runs.folder / "old")
    tiny.save_model(base, seed=1)
    for options in ([], ["--merge"]):
        assert "trained on other weights" in command("export", final, "out", *options, status=2)
    with pytest.raises(UserError, match="trained on other weights"):
        load(final)
    command("export", final, "out", "--merge", "--base", old)


@pytest.mark.slow
def test_sft_declares_the_end_of_turn_that_it_taught(base, runs):
    messages = [byte_models.user("hi"), byte_models.assistant("yo")]
    rows = tiny.write_rows(runs.folder / "rows.jsonl", [{"messages": messages}] * 5)
    keys = [f"model.name={base}", f"data.path={rows}", "eval.every=0", "checkpoint.best=null"]
    run = runs.train(tiny.stage_of(runs.toy, "sft"), *keys, "run.steps=1")
    assert TURN in read(run.path / "final/generation_config.json")["eos_token_id"]


def test_the_cards_code_loads_the_revision_that_was_trained(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(["main", "v2"]):
        (repository / "refs" / branch).write_text(str(seed) * 40)
        tiny.save_model(repository / "snapshots" / (str(seed) * 40), seed=seed)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("rlhf.models.loading.pretrained.is_local", lambda name, key: True)
    trained = {}
    for revision in (None, "v2"):
        exporter, trained[revision] = exporter_of("lab/tiny", 2, options=LoadOptions(revision))
        exporter.export(tmp_path / str(revision))
    (repository / "refs/main").write_text("1" * 40)  # its owner has pushed since

    tokens = torch.tensor([[1, 7, 8]])
    for revision, model in trained.items():
        loaded = run_card(tmp_path / str(revision))["model"]
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_the_cards_code_rounds_the_base_as_qlora_did(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=64, head_dim=16)
    exporter, model = exporter_of(base, 2, options=LoadOptions(nf4=True, keeps_4_bits=True))
    exporter.export(tmp_path / "out")
    variables = run_card(tmp_path / "out", question="a b c")
    tokens = variables["tokens"]
    found, expected = variables["model"](tokens).logits, model(tokens).logits
    assert (found - expected).abs().max() < 0.05  # stock 4-bit layers multiply in 16 bits


@pytest.mark.parametrize(("family", "bias"), [("llama", None), ("llama", 2.0), ("mamba", None)])
def test_a_reward_models_card_gives_its_score(tmp_path, family, bias):
    base = Path(tiny.save_model(tmp_path / "base", family))
    edit_config(base, architectures=["AForSequenceClassification"], id2label={"0": "score"})
    head = {"score.weight": torch.randn(1, 32, generator=torch.Generator().manual_seed(0))}
    edit_tensors(base, head | ({"score.bias": torch.tensor([bias])} if bias else {}))
    exporter, model = exporter_of(base)
    exporter.export(tmp_path / "out")
    variables = run_card(tmp_path / "out", question="a b", response=" c")
    expected = model(input_ids=torch.tensor([[tiny.BOS, 6, 7, 8]])).logits.item()
    assert variables["score"] == pytest.approx(expected, abs=1e-5)


def test_sampling_settings_and_stop_strings_are_those_of_the_evaluation(tmp_path):
    letters = string.ascii_letters
    usage = Usage(stop_strings=list(letters), temperature=0.6, top_p=0.9, max_new_tokens=50)
    base = byte_models.save_byte_model(tmp_path / "base", byte_models.byte_tokenizer())
    exporter, _ = exporter_of(base, usage=usage)
    exporter.export(tmp_path / "out")
    torch.manual_seed(0)
    variables = run_card(tmp_path / "out", question="a b")
    *start, last = variables["response"]
    assert last in letters
    assert not set(start) & set(letters)
    found = variables["model"].generation_config
    assert (found.do_sample, found.temperature, found.top_p, found.top_k) == (True, 0.6, 0.9, 0)


def test_a_base_that_transformers_5_saved_is_written_for_4_too_even_once_it_is_gone(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    base = tiny.save_model(tmp_path / "base", rope_parameters=rope)
    exporter, _ = exporter_of(base)
    shutil.rmtree(base)
    exporter.export(out := tmp_path / "out")
    config = read(out / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (1e6, rope)
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters == rope
    settings = read(out / "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in settings
    assert "<user>" in transformers.AutoTokenizer.from_pretrained(out).all_special_tokens


def test_the_code_that_a_base_names_goes_with_its_export(tmp_path):
    base = Path(tiny.save_model(tmp_path / "base"))
    edit_config(base, auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    (base / "modeling_own.py").write_text("from .layers_own import Own\nraise SystemExit\n")
    (base / "layers_own.py").write_text("raise SystemExit\n")
    exporter_of(base)[0].export(tmp_path / "out")
    assert {"modeling_own.py", "layers_own.py"} <= set(os.listdir(tmp_path / "out"))


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3"])
def test_final_is_read_back_and_a_wrong_weight_is_reported(tmp_path, monkeypatch, family):
    exporter, _ = exporter_of(families.save_family(family, tmp_path / "base"))
    exporter.export(tmp_path / "right")

    def save_wrongly(tensors, path, metadata):
        save_file({name: tensor + 1 for name, tensor in tensors.items()}, path, metadata)

    monkeypatch.setattr(model_files, "save_file", save_wrongly)
    with pytest.raises(RunError, match="does not give the trained"):
        exporter.export(tmp_path / "wrong")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_small_adapter_survives_the_16_bits_of_a_vllm_engine(dtype):
    model = tiny.make_model(hidden_size=128, intermediate_size=256).to(dtype).float()
    start = {name: weight.clone() for name, weight in model.named_parameters()}
    weights = ModelWeights(model)
    add_lora(model, LoraConfig(rank=4), seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=torch.finfo(dtype).eps / 100)

    def change(tensors):
        return torch.cat([(tensor.float() - start[name]).flatten() for name, tensor in tensors])

    trained = change(weights.merged())
    nearest = change((name, weight.to(dtype)) for name, weight in weights.merged())
    sent = dict(model_files.ModelFiles(weights, dtype).stream())
    kept = change((name, sent[name]) for name in weights.names)
    assert nearest @ trained / (trained @ trained) < 0.3
    assert (kept @ trained / (trained @ trained)).item() == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(dict(model_files.ModelFiles(weights, dtype).stream()), sent)
