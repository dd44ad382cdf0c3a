"""Callbacks that a recipe names see the model, samples and metrics, and can log and stop."""

import pytest

from rlhf.models.loading.pretrained import Pretrained
from tests.helpers import launching, tiny
from tests.helpers.running import Run

CALLBACKS = """
import torch, transformers, rlhf

def probe(step, samples, model, tokenizer, log):
    inputs = tokenizer("b c d", return_tensors="pt")
    log("probe/logit", model(**inputs).logits[0, -1, 7])
    log("probe/length", model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape[1])
    log("probe/samples", len(samples))
    log("step", -1)
    samples.clear()
    model.train()

def enough(metrics, log):
    log("rank", int(__import__("os").environ.get("RANK", 0)))
    if metrics["step"] == 1:
        raise rlhf.StopTraining("That will do.")

def fails(step):
    if step == 1:
        raise ZeroDivisionError

def exits():
    raise SystemExit(0)

def logs_text(log):
    log("note", "fine")

def wants_more(metrics, optimizer):
    pass

class FromTrl(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        print("begins", state.global_step, args.max_steps)

    def on_log(self, args, state, control, logs=None, **kwargs):
        logs["doubled"] = 2 * logs["reward"]
        control.should_training_stop = state.global_step == 2

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        print("evaluates", state.global_step, metrics["eval_prompts"])

    def on_train_end(self, args, state, control, **kwargs):
        print("ends", len(state.log_history))

    def on_substep_end(self, args, state, control, **kwargs):
        pass
"""


@pytest.fixture
def named(tmp_path):
    (tmp_path / "callbacks.py").write_text(CALLBACKS)
    return lambda name: f"run.callbacks={tmp_path}/callbacks.py:{name}"


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_callback_uses_the_current_model_and_leaves_the_run_as_it_was(runs, named, lora_rank):
    model = tiny.save_model(runs.folder / "model", attention_dropout=0.5)
    options = [f"model.name={model}", f"model.lora.rank={lora_rank}"]
    run = runs.train(*options, named("probe"))
    plain = runs.train(*options)
    assert run.samples == plain.samples
    assert run.column("policy/grad_norm") == pytest.approx(plain.column("policy/grad_norm"))

    final = Pretrained(str(run.path / "final"), "final")
    inputs = final.tokenizer()("b c d", return_tensors="pt")
    logits = final.load(final.policy_class, "model").model(**inputs).logits
    first, *_, last = run.column("probe/logit")
    assert first != pytest.approx(last, abs=1e-4)
    assert last == pytest.approx(logits[0, -1, 7].item(), abs=1e-5)
    assert run.column("probe/length") == [6, 6, 6]
    assert run.column("probe/samples") == [5, 5, 10]
    assert (run.column("step"), run.column("logged_step")) == ([0, 1, 2], [-1, -1, -1])


def test_a_trainer_callback_gets_its_events_and_trls_names(runs, named):
    run = runs.train(named("FromTrl"), "run.steps=5")
    assert run.column("doubled") == [2 * reward for reward in run.column("reward/mean")]
    assert run.column("step") == [0, 1, 2]
    for line in ("begins 0 5", "evaluates 0 5.0", "ends 2", "on_substep_end, which is never"):
        assert line in run.output


def test_the_step_in_which_a_callback_fails_is_logged_and_saved(runs, named):
    with pytest.raises(ZeroDivisionError):
        runs.train(named("fails"), name="run")
    run = Run(runs.folder / "run")
    assert run.column("step") == [0, 1]
    assert [path.name for path in run.checkpoints] == ["step-000001"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("exits", "tried to exit"),
        ("logs_text", "logged a str as note"),
        ("wants_more", "needs the argument optimizer"),
        ("missing", "has no function or class missing"),
    ],
)
def test_a_faulty_callback_is_named(runs, named, name, words):
    assert words in runs.refusal(named(name))


@pytest.mark.slow
def test_ranks_log_and_stop_together(runs, named):
    arguments, path = runs.arguments(named("enough"), "run.max_seconds=1000")
    output, _ = launching.run_ranks(2, [*launching.TRAIN, *arguments])
    assert "Training ends after step 1. That will do." in output
    assert Run(path).column("rank") == [0, 0]
