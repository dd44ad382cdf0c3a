"""A user's mistake ends with status 2 and a message that names it."""

import json

import pytest

from rlhf.models.loading.pretrained import Pretrained
from tests.helpers import launching, tiny


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("+optim.lrr=1", "Did you mean optim.lr?"),
        ("++rolout.prompts=1", "Did you mean rollout.prompts?"),
        ("optim=1", "is a section"),
        ("optim.lr", "write key=value"),
        ("optim.lr=fast", "optim.lr"),
        ("optim.lr=-1", "optim.lr must be at least 0"),
        ("optim.lr=nan", "finite"),
        ("optim.lr=1,2", "several values"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("rollout.min_p=0.1", "differ from the one that is trained"),
        ("+rollout.min_new_tokens=4", "differ from the one that is trained"),
        ("critic.kind=both", "shared, separate"),
        ("+recipe=quickstrat", "Did you mean quickstart?"),
        ("algorithm=gpro", "Choose from: apo, cispo"),
        ("algorithm.loss.clip_hi=1", "Did you mean clip_high?"),
        ("algorithm.loss.dual_clip=0.5", "dual_clip must be above 1"),
        ("algorithm.advantage.lam=high", "must be of type float"),
        ("algorithm=grpo rollout.samples=1", "rollout.samples of 2 or more"),
        ("algorithm=rebel rollout.samples=1", "rollout.samples of 2 or more"),
        ("algorithm=apo kl.coef=0.1", "count that twice"),
        ("kl.placement=loss", "anchors nothing"),
        ("kl.target=6 kl.horizon=1", "negative"),
        ("update.minibatches=6", "more than the 5 responses"),
        ("hardware=gpu", "no CUDA device"),
        ("model.name=./nowhere", "no such file or folder"),
        ("data.path=nowhere.jsonl", "no such file"),
        ("data.prompt_column=promt", "Set data.prompt_column to one of: prompt"),
        ("data.template=Go!", "must hold {prompt}"),
        ("data.max_prompt_tokens=2", "longer than 2 tokens"),
        ("rollout.max_new_tokens=128", "128-token context"),
        ("data.max_prompt_tokens=120", "128-token context"),
        ("reward.function=nowhere.py:f", "no file nowhere.py"),
        ("reward.function=tests.helpers.tiny:missing", "It defines: make_tokenizer"),
        ("reward.function=rlhf.rewards.gsm8k:reward", "needs the argument answer"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(runs, monkeypatch, override, message):
    monkeypatch.setattr(Pretrained, "load", None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert message in runs.refusal(*override.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[float('nan')] * len(completions)", "returned NaN"),
        ("[1.0]", "1 values for 5 completions"),
        ("1.0", "a float for 5 completions"),
        ("['1'] * len(completions)", "Return a finite number"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_reward_that_gives_no_usable_numbers_is_refused(runs, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def score(completions, **rest):\n    return {body}\n")
    assert message in runs.refusal(f"reward.function={tmp_path}/mine.py:score")


def test_a_model_without_eos_is_refused(runs, tmp_path):
    model = tiny.save_model(
        tmp_path / "model", tokenizer=tiny.make_tokenizer(eos=None), eos_token_id=None
    )
    assert "declares no EOS" in runs.refusal(f"model.name={model}")


def test_pickled_weights_are_not_loaded(runs, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    (tmp_path / "model/model.safetensors").rename(tmp_path / "model/pytorch_model.bin")
    assert "safetensors" in runs.refusal(f"model.name={model}")


def test_a_checkpoints_own_code_runs_only_when_trusted(runs, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "model.trust_remote_code" in runs.refusal(f"model.name={model}")
    assert not (tmp_path / "ran").exists()


def test_a_language_model_is_no_reward_model_and_a_critic_needs_our_vocabulary(runs, tmp_path):
    other = tiny.save_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(list("jihgfedcba")))
    assert "not a trained sequence classifier" in runs.refusal(f"reward.model={other}")
    assert "another vocabulary" in runs.refusal("critic.kind=separate", f"critic.name={other}")


def test_a_broken_line_is_named(runs, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n\n{"prompt": \n')
    assert "rows.jsonl, line 3" in runs.refusal(f"data.path={tmp_path}/rows.jsonl")


@pytest.mark.slow
def test_overlong_prompts_are_dropped_and_counted(runs):
    run = runs.train("data.max_prompt_tokens=9")
    assert "Dropped 12 of 24 training prompts" in run.output
    assert {sample["prompt"] for sample in run.samples} <= {
        row["prompt"] for row in tiny.toy_rows(29)
    }


@pytest.mark.slow
def test_an_unreachable_hub_is_reported_without_retries(tmp_path):
    closed = f"http://127.0.0.1:{launching.free_port()}"
    environment = {
        "HF_ENDPOINT": closed,
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path),
        "NO_PROXY": "127.0.0.1",
    }
    output = launching.run(
        [*launching.TRAIN, "+recipe=gsm8k_ppo"], status=2, cwd=tmp_path, **environment
    )
    assert all(word in output for word in ("model.name", "data.path", "quickstart"))
    assert "Traceback" not in output
    assert "Retrying" not in output


@pytest.mark.slow
def test_a_slip_in_the_config_is_found_without_importing_torch():
    program = """
import sys
from rlhf.train import main
print(main(["optim.lrr=1"]), main(["-m", "optim.lrr=1,2"]), "torch" in sys.modules)
"""
    assert launching.run(["-c", program]).endswith("2 2 False\n")


@pytest.mark.parametrize(
    ("stage", "key"), [("toy", "data.max_prompt_tokens=118"), ("sft", "supervised.max_tokens=128")]
)
def test_a_row_too_long_for_the_model_stops_a_new_run_unless_it_may_be_dropped(
    runs, tmp_path, stage, key
):
    rows = [*tiny.written_rows(5), {"prompt": " ".join("b" * 130), "completion": " a"}]
    options = [f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "eval.every=0"]
    options += [tiny.stage_of(runs.toy, stage), "checkpoint.best=null", "run.steps=1"]
    message = runs.refusal(*options)
    assert "rows.jsonl, line 6: it is longer than" in message
    assert key in message
    assert "Dropped 1 of 6" in runs.train(*options, "data.strict=false").output
