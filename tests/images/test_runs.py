"""Whole runs on images: what is trained, what is exported, and what is refused."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import rlhf
from rlhf import evaluate, export
from rlhf.data.image_store import ImageStore
from rlhf.models.vision import images
from scripts import check_images
from tests.helpers import reward_server, tiny
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.families import IMAGE
from tests.helpers.running import experience_of, record_gradients, relative_error
from tests.helpers.vision import Stock, needs_images, picture, question

pytestmark = [pytest.mark.slow, needs_images]

GRPO = ("algorithm=grpo", "rollout.prompts=3", "rollout.samples=3", "rollout.max_new_tokens=4")
NUM_ROWS = 5


@pytest.fixture
def data(tmp_path):
    """The options that name rows which differ only in their image and their replies."""
    rows = []
    for seed in range(NUM_ROWS):
        picture(seed).save(tmp_path / f"{seed}.png")
        replies = {"completion": f" c{seed}", "chosen": f" c{seed}", "rejected": " no"}
        rows.append({"prompt": "What is it?", "image": f"{seed}.png", **replies})
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return f"data.path={path}", f"data.eval_path={path}", "data.hold_out=rows"


@pytest.fixture
def llava(checkpoint, data):
    return f"model.name={checkpoint('llava')}", *data


def reply_logprobs(stock, seed, reply):
    tokens = stock.processor.tokenizer.encode(reply + "<end>", add_special_tokens=False)
    return stock.logprobs([question(picture(seed), "What is it?")], tokens)


def sft_loss(stock):
    return -torch.cat([reply_logprobs(stock, seed, f" c{seed}") for seed in range(NUM_ROWS)]).mean()


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_sft_has_the_stock_loss_and_gradient(runs, toy, checkpoint, data, family):
    stock = Stock(checkpoint(family))
    loss = sft_loss(stock)
    loss.backward()
    options = (tiny.stage_of(toy, "sft"), f"model.name={checkpoint(family)}", *data, "run.steps=1")
    runs.toy = []
    with runs.trainer(*options) as trainer:
        recorded = record_gradients(trainer)
        trainer.run()

    language = {*stock.model.get_decoder().parameters(), stock.model.lm_head.weight}
    weights = stock.model.named_parameters()
    expected = {f"policy.model.{name}": w.grad for name, w in weights if w in language}
    assert relative_error(recorded[0], expected) < 1e-4


def test_a_teacher_is_shown_the_images_and_one_that_reads_only_text_is_refused(
    runs, checkpoint, llava, tmp_path
):
    options = [*llava, "algorithm=distill", "rollout.prompts=2", "rollout.max_new_tokens=3"]
    itself = f"teacher.name={checkpoint('llava')}"
    run = runs.train(*options, itself, "teacher.form=full", "run.steps=1", "eval.limit=2")
    assert run.column("eval/teacher_kl")[0] == pytest.approx(0, abs=1e-6)
    assert run.column("teacher/kl") == pytest.approx([0], abs=1e-6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llava"))
    blind = tiny.save_model(tmp_path / "blind", tokenizer=tokenizer)
    assert "reads only text" in runs.refusal(*options, f"teacher.name={blind}")


def test_dpo_moves_the_stock_margins(runs, toy, checkpoint, llava):
    runs.toy = [tiny.stage_of(toy, "dpo")]
    run = runs.train(*llava, "supervised.beta=1")

    def margins(folder):
        stock = Stock(folder)
        differences = [
            reply_logprobs(stock, seed, f" c{seed}").sum()
            - reply_logprobs(stock, seed, " no").sum()
            for seed in range(NUM_ROWS)
        ]
        return torch.stack(differences)

    gain = margins(run.path / "final") - margins(checkpoint("llava"))
    expected = -torch.nn.functional.logsigmoid(gain).mean().item()
    assert run.column("eval/loss") == pytest.approx([math.log(2), expected], abs=1e-4)
    assert expected < 0.5


@pytest.mark.parametrize("rank", [0, 2])
def test_the_export_keeps_the_class_and_the_changed_processor(runs, toy, checkpoint, data, rank):
    runs.toy = [tiny.stage_of(toy, "sft")]
    changes = "model.processor_kwargs={do_image_splitting: true, size: {longest_edge: 112}}"
    base = checkpoint("idefics3")
    run = runs.train(f"model.name={base}", *data, changes, f"model.lora.rank={rank}")

    stock = Stock(run.path / "final")
    assert type(stock.model) is transformers.Idefics3ForConditionalGeneration
    assert stock.inputs([question(picture(0))])["pixel_values"].shape[1] > 1
    first_loss, last_loss = run.column("eval/loss")
    assert last_loss < first_loss
    assert sft_loss(stock).item() == pytest.approx(last_loss, abs=1e-4)
    pixels = stock.inputs([question(picture(0))])["pixel_values"]
    trained, untrained = (s.model.get_image_features(pixels) for s in (stock, Stock(base)))
    assert torch.equal(trained.pooler_output[0], untrained.pooler_output[0])

    merged = run.path.with_name("merged")
    assert export.main([str(run.path), str(merged), "--merge"]) == 0
    assert sft_loss(Stock(merged)).item() == pytest.approx(last_loss, abs=1e-4)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_multimodal_checkpoint_trains_on_text_alone(runs, checkpoint, family):
    run = runs.train(f"model.name={checkpoint(family)}", *GRPO)
    assert "plain path" not in run.output
    assert max(run.column("policy/logprob_gap")) < 1e-4
    final = run.path / "final"
    assert type(Stock(final).model) is type(Stock(checkpoint(family)).model)
    before = load_file(Path(checkpoint(family), "model.safetensors"))
    after = load_file(final / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert not any("vis" in name or "projector" in name for name in changed)


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_the_image_token_is_never_sampled(runs, checkpoint, data, tmp_path, family):
    """The model is made to put nearly all of its probability on that token."""
    stock = Stock(checkpoint(family))
    messages = [question(picture(0), "What is it?")]
    with torch.no_grad():
        hidden = stock.model.model(**stock.inputs(messages)).last_hidden_state[0, -1]
        stock.model.lm_head.weight[IMAGE] = 30 * hidden / hidden.square().sum()
    assert stock.model(**stock.inputs(messages)).logits[0, -1].softmax(-1)[IMAGE] > 0.99
    stock.model.save_pretrained(tmp_path / "eager")
    stock.processor.save_pretrained(tmp_path / "eager")

    options = (f"model.name={tmp_path / 'eager'}", *data, *GRPO, "kl.coef=0.1")
    with runs.trainer(*options, f"rollout.prompts={NUM_ROWS}") as trainer:
        episodes, batch = experience_of(trainer)
    for episode, scored in zip(episodes, batch.ref_logprobs, strict=True):
        assert IMAGE not in episode.tokens
        assert scored[: episode.length].tolist() == pytest.approx(episode.logprobs, abs=1e-4)


@pytest.fixture
def encoded_keys(monkeypatch):
    """A list that gains an image's key whenever its pixels are made for a vision tower."""
    keys = []
    model_inputs = ImageStore.model_inputs

    def recording(store, key):
        keys.append(key)
        return model_inputs(store, key)

    monkeypatch.setattr(ImageStore, "model_inputs", recording)
    return keys


def test_an_image_is_encoded_once_and_a_full_cache_changes_nothing(
    runs, llava, encoded_keys, monkeypatch
):
    options = (*llava, *GRPO, "kl.coef=0.1", "update.epochs=2")
    cached = runs.train(*options)
    num_probe_images = 2
    assert len(encoded_keys) == len(set(encoded_keys)) == NUM_ROWS + num_probe_images

    monkeypatch.setattr(images, "_CACHE_BYTES", 0)
    uncached = runs.train(*options)
    assert len(encoded_keys) > 2 * (NUM_ROWS + num_probe_images)
    torch.testing.assert_close(uncached.tensors(), cached.tensors(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "gap"),
    [
        (("algorithm=ppo", "critic.kind=separate", "model.lora.rank=2"), 1e-4),
        (("algorithm=ppo", "model.activation_checkpointing=true"), 1e-4),
        ((*GRPO, "update.microbatch_tokens=16", "rollout.max_rows=2"), 1e-4),
        ((*GRPO, "model.precision=bf16", "model.lora.rank=2"), 0.05),
        ((*GRPO, "rollout.max_staleness=1", "optim.lr=0"), 1e-4),
    ],
)
def test_the_trainer_agrees_with_the_sampler(runs, llava, options, gap):
    run = runs.train(*llava, *options)
    assert max(run.column("policy/logprob_gap")) < gap
    assert {row["prompt"] for row in run.samples} == {"What is it?"}


def test_a_run_resumes_exactly_and_not_with_another_image(runs, llava, tmp_path):
    options = (*llava, *GRPO, "optim.schedule=constant", "eval.every=1")
    whole = runs.train(*options)
    runs.train(*options, "run.steps=1", name="halves")
    runs.train(*options, name="halves").assert_identical(whole)

    picture(99).save(tmp_path / "0.png")
    assert "not what the run began with" in runs.refusal(*options, "run.steps=3", name="halves")


def test_the_evaluate_command_shows_the_images(runs, llava, capsys):
    run = runs.train(*llava, *GRPO)
    assert evaluate.main([*runs.toy, *llava, *GRPO, f"model.name={run.path / 'final'}"]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores["eval/reward"] == pytest.approx(run.column("eval/reward")[-1])


def test_fit_gives_the_reward_each_responses_image(toy, checkpoint, tmp_path):
    rows = [{"prompt": "What?", "image": picture(seed), "seed": seed} for seed in range(NUM_ROWS)]

    def sees_its_image(completions, image, seed):
        return [float(found == picture(number)) for found, number in zip(image, seed, strict=True)]

    overrides = {"model.name": checkpoint("llava"), "run.dir": tmp_path / "run", "eval.every": 0}
    recipe = toy[0].removeprefix("+recipe=")
    result = rlhf.fit(recipe, overrides, reward=sees_its_image, dataset=rows)
    assert result.metrics[-1]["reward/mean"] == 1
    assert type(result.model) is transformers.LlavaForConditionalGeneration


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_the_check_against_stock_transformers_passes(toy, checkpoint, family):
    assert check_images.main([*toy, f"model.name={checkpoint(family)}"]) == 0


def test_a_dry_run_marks_the_images_place(runs, llava):
    assert "<bos>u:<image>What is it?<end>a:" in runs.train(*llava, "run.dry=true").output


@pytest.mark.parametrize("stage", ["toy", "sft", "dpo"])
def test_a_text_model_refuses_an_image_column_unless_it_is_switched_off(runs, toy, data, stage):
    runs.toy = [tiny.stage_of(toy, stage)]
    assert "line 1: the column image holds an image" in runs.refusal(*data)
    runs.train(*data, "data.image_column=null", "run.dry=true")


def test_parts_that_would_not_see_the_images_are_refused(runs, toy, llava, checkpoint, tmp_path):
    vllm = FakeVllm(tiny.save_model(tmp_path / "served"))
    try:
        assert "not sent to vLLM" in runs.refusal(*llava, f"vllm.urls=[{vllm.url}]")
    finally:
        vllm.stop()
    scorer = tiny.save_classifier(tmp_path / "scorer")
    refusal = runs.refusal(*llava, "reward.function=null", f"reward.model={scorer}")
    assert "reward.model reads only text" in refusal
    judge = ["reward.url=http://127.0.0.1:9", "reward.judge=a", "reward.rubric=Rate it."]
    assert "reward.judge is sent the text alone" in runs.refusal(*llava, *judge)
    with reward_server.serving() as server:
        for key in ("reward.url", "eval.rewards.check.url"):
            assert "is sent the text alone" in runs.refusal(*llava, f"{key}={server.url}")
    runs.toy = [tiny.stage_of(toy, "reward_model")]
    assert "a reward model reads only text" in runs.refusal(*llava)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("{image_seq_lenght: 4}", "has no setting image_seq_lenght. Did you mean"),
        ("{image_seq_len: 9}", "check that model.processor_kwargs suit the model"),
    ],
)
def test_processor_settings_that_do_not_fit_are_refused(runs, checkpoint, data, changes, cause):
    options = (f"model.name={checkpoint('idefics3')}", f"model.processor_kwargs={changes}")
    assert cause in runs.refusal(*options, *data)


def test_a_conversation_keeps_the_prompts_image(runs, checkpoint, data):
    options = ("env.name=tests.rollout.test_multi_turn:Echo", "env.max_turn_tokens=2")
    run = runs.train(
        f"model.name={checkpoint('qwen3_vl')}", *data, *options, "rollout.max_new_tokens=40"
    )
    assert min(run.column("reward/mean")) >= 1 + 2 + 3  # every turn was played
    assert max(run.column("policy/logprob_gap")) < 1e-4
