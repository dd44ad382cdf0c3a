"""`rlhf.fit` takes the objects that a notebook holds, and leaves them as they were."""

import copy
import itertools
import json
import re
from pathlib import Path

import datasets
import pandas
import peft
import pytest
import torch
import transformers

import rlhf
from rlhf.envs import Feedback
from tests.helpers import tiny
from tests.helpers.running import ROOT, Run

pytestmark = pytest.mark.slow


@pytest.fixture
def fit(runs):
    recipe = runs.toy[0].removeprefix("+recipe=")
    numbers = itertools.count()

    def call(overrides=None, name=None, **arguments):
        folder = runs.folder / (name or f"fit{next(numbers)}")
        return rlhf.fit(recipe, {"run.dir": folder} | (overrides or {}), **arguments)

    return call


@pytest.fixture
def base(runs):
    return tiny.save_model(runs.folder / "base")


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def snapshot(model):
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    flags = [weight.requires_grad for weight in model.parameters()]
    return weights, [repr(model), model.config.to_dict(), model.training, flags]


def assert_unchanged(model, before):
    weights, rest = snapshot(model)
    torch.testing.assert_close(weights, before[0], rtol=0, atol=0)
    assert rest == before[1]


def test_the_manuals_port_of_a_grpo_trainer_script_runs_and_is_no_longer(runs, base, monkeypatch):
    page = (ROOT / "docs/migrating.md").read_text()
    objects, theirs, ours = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(ours.splitlines()) <= len(theirs.splitlines())
    assert len(ours) <= len(theirs)

    monkeypatch.chdir(runs.folder)
    script = {}
    exec(objects.replace("HuggingFaceTB/SmolLM2-135M-Instruct", base), script)
    model_before = snapshot(script["model"])
    lora_before = copy.deepcopy(script["lora"])
    exec(ours, script)

    assert_unchanged(script["model"], model_before)
    assert script["lora"] == lora_before
    result = script["result"]
    last = result.metrics[-1]
    assert last["reward/mean"] == pytest.approx(last["reward/brevity"] + last["reward/variety"] / 2)
    assert last["rollout/responses"] == last["step"] * 16
    assert script["history"].rewards == Run(result.path).column("reward/mean")
    adapter = json.loads((result.path / "final/adapter_config.json").read_text())
    assert (adapter["r"], adapter["base_model_name_or_path"]) == (8, base)
    assert sorted(adapter["target_modules"]) == ["q_proj", "v_proj"]  # peft's default for Llama
    assert not (result.path / "base").exists()


def test_a_changed_model_is_what_trains_and_the_run_can_be_resumed_and_exported(fit, runs, base):
    model = load(base).train()
    with torch.no_grad():
        model.lm_head.weight *= 2
    before = snapshot(model)
    fit({"run.steps": 1}, name="run", model=model)
    result = fit(name="run", model=model)
    assert_unchanged(model, before)

    with pytest.raises(rlhf.UserError, match="not the one that the run"):
        fit(name="run", model=tiny.make_model(seed=1), tokenizer=tiny.make_tokenizer())
    with pytest.raises(rlhf.UserError, match="no such file"):
        fit({"data.path": "typo.csv"}, name="refused", model=model)
    assert not (runs.folder / "refused/base").exists()
    model.save_pretrained(base)
    expected = runs.train(f"model.name={base}")
    assert Run(result.path).column("policy/grad_norm") == pytest.approx(
        expected.column("policy/grad_norm")
    )


def test_no_recipe_is_needed_and_the_tokenizer_is_the_one_passed(runs):
    options = {"run": {"dir": runs.folder / "run", "steps": 1}, "rollout.max_new_tokens": 4}
    arguments = {"model": tiny.make_model(), "reward": tiny.varied, "dataset": tiny.toy_rows()}
    with pytest.raises(rlhf.UserError, match="pass its tokenizer"):
        rlhf.fit(overrides=options, **arguments)
    tokenizer = tiny.make_tokenizer(chat=True)
    rlhf.fit(overrides=options | {"run.dry": True}, tokenizer=tokenizer, **arguments)
    assert not (runs.folder / "run").exists()
    result = rlhf.fit(overrides=options, tokenizer=tokenizer, **arguments)
    assert result.tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_a_peft_model_goes_on_with_an_adapter_of_its_shape(fit, base):
    config = peft.LoraConfig(r=2, target_modules=r".*\.0\..*(k|o)_proj", use_rslora=True)
    model = peft.get_peft_model(load(base), config)
    before = snapshot(model)
    result = fit(model=model)
    assert_unchanged(model, before)
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(result.path / "final")
    assert trained.state_dict().keys() == model.state_dict().keys()
    assert trained.active_peft_config.use_rslora


def test_rewards_are_named_weighted_and_may_be_models(fit, runs):
    scorer = tiny.save_classifier(runs.folder / "scorer")
    listed = fit(reward=[tiny.varied, (lambda completions: [1] * len(completions), 3), scorer])
    last = listed.metrics[-1]
    assert last["reward/mean"] == pytest.approx(last["reward/varied"] + 3 + last["reward/scorer"])
    mapped = fit({"reward.terms.first.weight": 2}, reward={"first": tiny.varied}).metrics[-1]
    assert mapped["reward/mean"] == pytest.approx(2 * mapped["reward/first"])


def test_an_environment_class_plays(fit):
    class Counts:
        def reset(self, row, seed):
            self.turns = 0

        def step(self, reply):
            self.turns += 1
            return Feedback("b", reward=1.0, done=self.turns == 2)

    overrides = {"env.max_turn_tokens": 2, "reward.function": None}
    assert fit(overrides, env=Counts).metrics[-1]["reward/mean"] == 2


def test_tools_are_shown_under_their_own_names(fit):
    def b(text: str) -> str:
        """Repeat the text.

        Args:
            text: What to repeat.
        """
        return text

    result = fit({"run.steps": 1}, tools=[b], tokenizer=tiny.make_tokenizer(chat=True))
    assert "python:tool_b" in (result.path / "config.yaml").read_text()
    assert all("transcript" in sample for sample in Run(result.path).samples)


def test_a_data_frame_trains_as_its_rows_do(fit, runs):
    frame = pandas.DataFrame(tiny.toy_rows(), index=range(100, 124))
    assert Run(fit(dataset=frame).path).samples == runs.train().samples


def endless_rows():
    for number in itertools.count():
        yield {"prompt": " ".join(tiny.WORDS[int(digit)] for digit in str(number))}


class Restarting:
    """An iterator that starts over at each `iter`, as a data set of reasoning-gym does."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        self.rest = self.rows()
        return self

    def __next__(self):
        return next(self.rest)


@pytest.mark.parametrize("wrap", [Restarting, datasets.IterableDataset.from_generator])
def test_an_endless_stream_is_read_in_order_and_its_run_can_be_extended(fit, monkeypatch, wrap):
    for module in ("rlhf.data.sets", "rlhf.data.given"):
        monkeypatch.setattr(f"{module}.STREAM_FINGERPRINT_ROWS", 4)
    overrides = {"data.eval_path": None, "eval.limit": 3}
    fit(overrides | {"run.steps": 1}, name="run", dataset=wrap(endless_rows))
    samples = Run(fit(overrides, name="run", dataset=wrap(endless_rows)).path).samples
    prompts = [row["prompt"] for row in itertools.islice(endless_rows(), 13)]
    assert {row["prompt"] for row in samples if row["split"] == "eval"} == set(prompts[:3])
    assert [row["prompt"] for row in samples if row["split"] == "train"] == prompts[3:]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "could not be loaded again"),
        ({"tokenizer": 3}, "must be one of transformers"),
        ({"peft_config": peft.IA3Config()}, "must be a peft.LoraConfig"),
        ({"peft_config": peft.LoraConfig(init_lora_weights="pissa")}, "pissa is not supported"),
        ({"peft_config": peft.LoraConfig(target_modules="nothing")}, "does not fit the model"),
        ({"reward": []}, "reward is empty"),
        ({"reward": [3]}, "must be a function"),
        ({"reward": tiny.make_model()}, "by its hub id or folder"),
        ({"dataset": pandas.DataFrame({"prompt": ["a", 1]})}, "values of one type"),
        ({"dataset": 3}, "must be a list of dictionaries"),
        ({"tools": [lambda: 1]}, "a name of its own"),
        ({"env": object()}, "must be a class"),
        ({"callbacks": [Path]}, "must be a function"),
    ],
)
def test_what_cannot_be_used_is_refused(fit, arguments, words):
    with pytest.raises(rlhf.UserError, match=words):
        fit(**arguments)


def test_a_hook_that_training_would_go_without_is_refused(fit, base):
    model = load(base)
    model.lm_head.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(rlhf.UserError, match="lm_head has a hook"):
        fit(model=model)


def test_a_misspelt_column_in_the_template_is_refused(fit):
    rows = [{"prompt": "a", "context": "b"}, {"prompt": "c", "context": "d"}]
    with pytest.raises(rlhf.UserError, match="the column is context"):
        fit({"data.template": "{contxt} {prompt}"}, dataset=rows)
    fit({"data.template": r"{x} \text{contxt} {prompt}", "run.steps": 0}, dataset=rows)
