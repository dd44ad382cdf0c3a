"""A checkpoint, and its export, are the model that training evaluated."""

import json
import os
import shlex
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from tests.checkpoint.test_evaluate import logged
from tests.helpers import choosing, launching, tiny
from tests.helpers.running import Run, Runs
from tests.results.conftest import EACH_STEP

pytestmark = pytest.mark.slow


def weights_of(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize(
    ("stage", "lora_rank"), [("toy", 0), ("toy", 2), ("sft", 2), ("reward_model", 2)]
)
def test_a_checkpoint_and_its_export_score_what_training_logged(
    runs, command, score, stage, lora_rank
):
    recipe = tiny.stage_of(runs.toy, stage)
    run = runs.train(recipe, *EACH_STEP, f"model.lora.rank={lora_rank}")
    out = runs.folder / "out"
    command("export", run.checkpoints[0], out)
    assert (out / "adapter_config.json").exists() == (lora_rank > 0 and stage != "reward_model")
    assert score(recipe, f"model.name={run.checkpoints[0]}") == logged(run, 1)
    assert score(recipe, f"model.name={out}") == logged(run, 1)

    command("export", run.path, runs.folder / "last")
    torch.testing.assert_close(weights_of(runs.folder / "last"), weights_of(run.path / "final"))
    configs = [next(f.glob("*config.json")) for f in (runs.folder / "last", run.path / "final")]
    assert len({json.loads(file.read_text()).get("pad_token_id") for file in configs}) == 1


def test_the_export_of_a_sharded_run_scores_what_training_logged(runs, command, score):
    arguments, path = runs.arguments(*EACH_STEP, "parallel.mode=fsdp2")
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    run = Run(path)
    command("export", run.checkpoints[0], runs.folder / "out")
    assert score(*runs.toy, f"model.name={run.checkpoints[0]}") == logged(run, 1)
    assert score(*runs.toy, f"model.name={runs.folder}/out") == logged(run, 1)


def test_stock_libraries_load_an_adapter_and_its_merged_form_alike(runs, command):
    template = "{% for m in messages %}{{ m.content }} j{% endfor %}"
    run = runs.train(*EACH_STEP, "model.lora.rank=2", f"data.chat_template={template}")
    command("export", run.path, runs.folder / "adapter")
    command("export", run.path / "final", runs.folder / "merged", "--merge")
    adapter = AutoPeftModelForCausalLM.from_pretrained(runs.folder / "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(runs.folder / "merged")
    tokens = torch.tensor([[1, 7, 8]])
    torch.testing.assert_close(adapter(tokens).logits, merged(tokens).logits)
    assert not merged(tokens).logits.allclose(tiny.make_model()(tokens).logits, atol=0.01)
    tokenizer = transformers.AutoTokenizer.from_pretrained(runs.folder / "adapter")
    assert tokenizer.chat_template == template


def best_at_step_2(completions, trainer_state):
    return [len(text) / 100 + (trainer_state.global_step == 2) for text in completions]


def test_the_last_lines_name_the_best_step_and_commands_that_work(runs, command, monkeypatch):
    reward = f"reward.function={__name__}:best_at_step_2"
    run = runs.train(*EACH_STEP, reward, "run.steps=6", "eval.temperature=1", name="my run")
    scores = run.column("eval/reward")
    best = 1 + scores[1:].index(max(scores[1:]))
    assert best < 6
    assert f"The best step was {best} of 6: eval/reward {scores[best]:.4g}." in run.output
    monkeypatch.setattr("sys.stdin", open(os.devnull))  # noqa: SIM115
    lines = run.output.partition("Next:\n")[2].splitlines()
    outputs = [command(*shlex.split(line)[1:]) for line in lines]
    assert [f"tep {best}, from" in output for output in outputs[1:]] == [True, True, True, False]
    assert "Verdict: unclear" in outputs[0]
    assert "The best step, on prompts that did not choose it: unclear" in run.output
    card = ModelCard.load(runs.folder / "my run-export/README.md")
    assert f"after {best} steps" in card.text
    assert "These prompts chose the best step" in card.text
    task = f"+recipe={run.path}/config.yaml"
    assert "would flatter it" in command("compare", runs.folder / "my run-export", task, status=2)
    assert "These prompts chose" in command("compare", run.path, runs.folder / "my run-export")
    assert f"`eval/reward`: `{scores[best]:.4g}`" in card.text
    assert str(runs.folder.parent) not in card.content


def test_an_export_is_exact_unless_a_dtype_is_named_and_follows_the_umask(runs, command):
    base = tiny.save_model(runs.folder / "base")
    tiny.make_model().bfloat16().save_pretrained(base)
    previous = os.umask(0o027)
    try:
        run = runs.train(f"model.name={base}")
        command("export", run.path, runs.folder / "exact")
        command("export", run.path, runs.folder / "rounded", "--dtype", "bfloat16")
    finally:
        os.umask(previous)
    for folder in (run.path, runs.folder / "rounded"):
        assert {file.stat().st_mode & 0o777 for file in folder.rglob("*.safetensors")} == {0o640}
    exact = weights_of(runs.folder / "exact")
    torch.testing.assert_close(exact, weights_of(run.path / "final"), rtol=0, atol=0)
    rounded = {name: weight.bfloat16() for name, weight in exact.items()}
    torch.testing.assert_close(weights_of(runs.folder / "rounded"), rounded, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(runs.folder / "rounded").dtype == torch.bfloat16


def test_a_run_in_bf16_exports_the_weights_that_its_products_saw(runs, command):
    base = tiny.save_model(runs.folder / "base")
    tiny.make_model().bfloat16().save_pretrained(base)
    run = runs.train(f"model.name={base}", "model.precision=bf16", "optim.lr=1e-4", "run.steps=1")
    checkpoint = max((run.path / "checkpoints").iterdir())
    command("export", checkpoint, runs.folder / "export")
    final, start = weights_of(run.path / "final"), weights_of(runs.folder / "base")
    torch.testing.assert_close(weights_of(runs.folder / "export"), final, rtol=0, atol=0)
    for name, weight in final.items():
        is_multiplied = name.endswith(("proj.weight", "lm_head.weight"))
        assert weight.equal(weight.bfloat16().float()) == is_multiplied, name
    name = "model.layers.0.mlp.up_proj.weight"
    assert 0 < (final[name] != start[name]).float().mean() < 0.9


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(runs, command):
    base = tiny.save_model(runs.folder / "base")
    run = runs.train(f"model.name={base}", "checkpoint.best=null", "model.lora.rank=2")
    out = runs.folder / "out"
    assert "is not a run folder" in command("export", base, out, status=2)
    assert "kept no best" in command("export", run.path, out, "--best", status=2)
    assert "already holds" in command("export", run.path, run.path / "final", status=2)
    assert "Add --merge" in command("export", run.path, out, "--push", "me/it", status=2)
    moved = shutil.move(base, runs.folder / "moved")
    assert "--base" in command("export", run.path, out, status=2)
    assert not out.exists()
    command("export", run.path, out, "--base", moved)
    assert AutoPeftModelForCausalLM.from_pretrained(out).name_or_path == str(moved)


def test_checkpoints_stand_for_models_through_a_whole_pipeline(runs, score):
    def pipeline(name_of):
        sft = name_of(runs.train(tiny.stage_of(runs.toy, "sft"), "optim.lr=0.003"))
        scorer = name_of(runs.train(tiny.stage_of(runs.toy, "reward_model"), f"model.name={sft}"))
        models = [f"model.name={sft}", f"reward.model={scorer}", f"critic.name={scorer}"]
        return runs.train(*models, "critic.kind=separate", "model.lora.rank=2", *EACH_STEP), scorer

    run, scorer = pipeline(lambda run: run.checkpoints[-1])
    expected, _ = pipeline(lambda run: run.path / "final")
    assert run.results == [pytest.approx(row, abs=1e-4) for row in expected.results]
    for result in (run.checkpoints[-1], run.path / "final"):
        assert score(*runs.toy, f"model.name={result}", f"reward.model={scorer}") == logged(run, 2)
    assert "is not a causal language model" in runs.refusal(f"model.name={scorer}")
    assert "Name its final/" in runs.refusal(f"model.name={run.path}")


def test_a_choice_policys_checkpoint_stands_for_a_model(tmp_path, capsys, score):
    run = Runs(choosing.CARTPOLE, tmp_path, capsys).train(*EACH_STEP, "run.steps=2")
    assert score(*choosing.CARTPOLE, f"model.name={run.checkpoints[0]}") == logged(run, 1)
