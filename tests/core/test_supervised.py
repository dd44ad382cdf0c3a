"""SFT, reward models and DPO against stock transformers, and each as the next stage's input."""

import json

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf import evaluate
from tests.helpers import tiny
from tests.helpers.running import record_gradients, relative_error

STAGES = ["sft", "reward_model", "dpo"]
ROWS = [row | {"margin": i / 4} for i, row in enumerate(tiny.written_rows(5))]


def summed_logprob(model, prompt, response):
    own, tokens = (
        tiny.make_tokenizer()(text)["input_ids"] for text in (prompt, f"{prompt}{response} <eos>")
    )
    labels = torch.tensor([-100] * len(own) + tokens[len(own) :])
    return -F.cross_entropy(
        model(torch.tensor([tokens])).logits[0, :-1], labels[1:], reduction="sum"
    )


def plain_loss(stage, model, reference):
    if stage == "sft":
        tokens = sum(len(row["completion"].split()) + 1 for row in ROWS)
        return (
            -sum(summed_logprob(model, row["prompt"], row["completion"]) for row in ROWS) / tokens
        )

    def score(prompt, response):
        if stage == "dpo":
            return 0.3 * (
                summed_logprob(model, prompt, response)
                - summed_logprob(reference, prompt, response)
            )
        return model(**tiny.make_tokenizer()(prompt + response, return_tensors="pt")).logits[0, 0]

    total = 0
    for row in ROWS:
        chosen, rejected = (
            score(row["prompt"], row["chosen"]),
            score(row["prompt"], row["rejected"]),
        )
        total -= (chosen - rejected - row["margin"] - 0.1).sigmoid().log()
        total += 0.01 * (chosen + rejected) ** 2 * (stage == "reward_model")
    return total / len(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("stage", STAGES)
def test_the_loss_and_gradient_are_those_of_a_plain_float64_loop(runs, tmp_path, stage, family):
    start = tiny.save_model(tmp_path / "model", family)
    options = [
        tiny.stage_of(runs.toy, stage),
        f"model.name={start}",
        f"data.path={tiny.write_rows(tmp_path / 'r.jsonl', ROWS)}",
    ]
    options += [
        "eval.every=0",
        "supervised.beta=0.3",
        "supervised.margin=0.1",
        "update.microbatch_tokens=20",
        "rollout.temperature=0.5",
    ]
    final = runs.train(*options, "run.steps=1", name="run").path / "final"
    kind = AutoModelForSequenceClassification if stage == "reward_model" else AutoModelForCausalLM
    model = kind.from_pretrained(final).double()
    with runs.trainer(*options, name="run") as trainer:
        recorded = record_gradients(trainer)
        trainer.step()
    loss = plain_loss(stage, model, AutoModelForCausalLM.from_pretrained(start).double())
    loss.backward()
    assert trainer.state.unreported["metrics"]["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = dict(zip(recorded[0], (weight.grad for weight in model.parameters()), strict=True))
    assert relative_error(recorded[0], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_learns_and_resumes_bit_identically(runs, stage, rank):
    options = [
        tiny.stage_of(runs.toy, stage),
        f"model.lora.rank={rank}",
        "optim.lr=1e-2",
        "eval.every=6",
    ]
    runs.train(*options, "run.steps=6", name="run")
    run = runs.train(*options, "supervised.epochs=2.5", name="run")
    assert run.column("train/epochs")[-1] == 2.5
    assert run.column("eval/loss")[-1] < 0.6 * run.column("eval/loss")[0]
    assert stage == "sft" or run.column("eval/accuracy")[-1] == 1
    run.assert_identical(runs.train(*options, "run.steps=18"))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_each_stages_result_is_the_next_ones_input_and_scores_the_same_in_stock_transformers(
    runs, tmp_path, capsys, rank
):
    base = tiny.save_model(
        tmp_path / "chat",
        tokenizer=tiny.make_tokenizer(chat=True, pad="<eos>"),
        pad_token_id=tiny.EOS,
    )
    lora = f"model.lora.rank={rank}"
    sft = runs.train(tiny.stage_of(runs.toy, "sft"), f"model.name={base}", lora).path / "final"
    scoring = tiny.stage_of(runs.toy, "reward_model")
    scorer = runs.train(scoring, f"model.name={sft}", lora, "optim.lr=1e-2")
    final = scorer.path / "final"
    assert (
        runs.train(tiny.stage_of(runs.toy, "dpo"), f"model.name={sft}", lora).column(
            "eval/accuracy"
        )[0]
        == 0.5
    )

    assert evaluate.main([scoring, f"model.name={final}"]) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found == pytest.approx(
        {k: v for k, v in scorer.metrics[-1].items() if k.startswith("eval/")}, abs=1e-4
    )
    assert evaluate.main([scoring, f"model.name={sft}"]) == 2

    ppo = runs.train(
        f"model.name={sft}",
        f"reward.model={final}",
        "critic.kind=separate",
        f"critic.name={final}",
        lora,
    )
    model, report = AutoModelForSequenceClassification.from_pretrained(
        final, output_loading_info=True
    )
    assert not any(report.values())
    chats = [
        [{"role": "user", "content": s["prompt"]}, {"role": "assistant", "content": s["response"]}]
        for s in ppo.samples
    ]
    batch = AutoTokenizer.from_pretrained(final).apply_chat_template(
        chats, padding=True, return_tensors="pt"
    )
    assert model(**batch).logits[:, 0].tolist() == pytest.approx(
        [s["reward"] for s in ppo.samples], abs=1e-4
    )


def test_a_reward_model_saved_by_peft_keeps_its_head(runs, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(
        tiny.save_model(tmp_path / "base"), num_labels=1
    )
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "rm")
    for sample in runs.train(f"reward.model={tmp_path}/rm").samples:
        tokens = tiny.make_tokenizer()(sample["prompt"] + sample["response"], return_tensors="pt")
        assert sample["reward"] == pytest.approx(adapted(**tokens).logits.item(), abs=1e-4)


def test_sft_with_a_reward_also_samples_when_it_evaluates(runs):
    options = ["reward.function=tests.helpers.tiny:share_of_a", "optim.lr=1e-2", "run.steps=10"]
    run = runs.train(tiny.stage_of(runs.toy, "sft"), *options)
    assert run.column("eval/reward")[0] < 0.5 < run.column("eval/reward")[-1]
    assert "after:" in run.output


def test_overlong_examples_are_dropped_and_counted_never_cut(runs):
    assert (
        " of 36 training examples: they are longer than 11"
        in runs.train(tiny.stage_of(runs.toy, "sft"), "supervised.max_tokens=11").output
    )
