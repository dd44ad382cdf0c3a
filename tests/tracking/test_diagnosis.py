"""Each diagnosis fires, once, on a run that is broken in its way."""

import json

import pytest

from rlhf.checkpoint.logs import read_log
from rlhf.inference import sampling
from rlhf.tracking.diagnosis import DiagnosisSettings, Diagnostician

HERE = "reward.function=tests.tracking.test_diagnosis"
LEARNS = [
    "reward.function=tests.helpers.tiny:share_of_a",
    "rollout.prompts=8",
    "rollout.max_new_tokens=6",
    "eval.every=0",
]
GAMED = [
    "algorithm=rloo",
    "kl.coef=0",
    "optim.lr=4e-3",
    "run.steps=15",
    "eval.every=5",
    "eval.temperature=1",
]
BROKEN = {
    "not_moving": [*LEARNS, "optim.lr=1e-6", "model.lora.rank=16", "run.steps=6"],
    "kl_runaway": [*LEARNS, "kl.coef=1e-6", "optim.lr=2e-2", "run.steps=12"],
    "kl_negative": [
        *LEARNS,
        "rollout.max_staleness=8",
        "update.epochs=6",
        "optim.lr=2e-2",
        "run.steps=9",
    ],
    "entropy_collapse": [*LEARNS, "kl.coef=0", "optim.lr=2e-2", "run.steps=15"],
    "cut_off": ["rollout.max_new_tokens=1", "reward.unfinished_score=0", "run.steps=6"],
    "equal_rewards": [f"{HERE}:nothing", "run.steps=6"],
    "useless_critic": [*LEARNS, "critic.lr=0", "run.steps=30", "rollout.max_new_tokens=3"],
    "heavy_clipping": ["update.epochs=6", "optim.lr=1e-2", "run.steps=4"],
    "reward_hacking": [*GAMED, f"{HERE}:pays_for_one_word"],
}


def nothing(completions):
    return [0.0] * len(completions)


def pays_for_one_word(completions, log_extra):
    log_extra("accuracy", [text.split() == ["b"] for text in completions])
    return [text.split().count("a") for text in completions]


def findings(run):
    return list(read_log(run.path / "diagnoses.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_run_is_told_what_is_wrong(runs, name):
    run = runs.train(*BROKEN[name])
    (message,) = [finding["message"] for finding in findings(run) if finding["name"] == name]
    assert run.output.count(message) == 1
    assert message[:40] in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_a_sampler_at_the_wrong_temperature_is_noticed_and_a_resume_does_not_repeat_it(
    runs, monkeypatch
):
    choose = sampling.choose_tokens
    monkeypatch.setattr(
        sampling, "choose_tokens", lambda logits, uniforms, _: choose(logits, uniforms, 0.8)
    )
    assert "The sampler and the trainer disagree" in runs.train(name="run").output
    resumed = runs.train("run.steps=4", name="run")
    assert "disagree" not in resumed.output
    assert [(finding["step"], finding["name"]) for finding in findings(resumed)] == [
        (1, "sampler_mismatch")
    ]


@pytest.mark.slow
def test_a_healthy_run_is_told_nothing(runs):
    run = runs.train(*LEARNS, "kl.coef=0.1", "run.steps=20", "eval.every=5", "update.minibatches=2")
    assert run.column("reward/mean")[-1] > run.column("reward/mean")[0]
    assert not findings(run)


def drifting_metrics(step):
    """The critic is useful only at first. Later the entropy collapses, and the reward is gamed."""
    is_late = step > 60
    return {
        "step": step,
        "kl/coef": 0.1,
        "critic/explained_variance": 0.5 if 10 < step < 20 else 0.0,
        "policy/entropy": 0.01 if step > 50 else 1.0,
        "reward/mean": 1.0 if is_late else 0.0,
        "reward/std": 0.1,
        "response/length": 30.0 if is_late else 10.0,
        "eval/reward": 0.0 if step % 10 == 0 else None,
    }


@pytest.mark.parametrize("stop", [0, 3, 29, 33, 52, 55, 68])
def test_a_resumed_run_gets_the_diagnoses_of_one_that_never_stopped(tmp_path, stop):
    settings = DiagnosisSettings(
        is_choice_policy=False,
        uses_16_bits=False,
        uses_vllm=False,
        uses_gspo=False,
        kl_target=None,
        max_new_tokens=32,
        expects_an_end=True,
    )
    diagnostician = Diagnostician(settings)
    reported = []
    for step in range(80):
        reported += diagnostician.diagnose(drifting_metrics(step))
        if step == stop:
            logs = {"metrics": map(drifting_metrics, range(stop + 1)), "diagnoses": reported}
            for name, rows in logs.items():
                lines = [json.dumps(row) + "\n" for row in rows]
                (tmp_path / f"{name}.jsonl").write_text("".join(lines))
            diagnostician = Diagnostician(settings)
            diagnostician.resume(tmp_path)
    assert [(finding["step"], finding["name"]) for finding in reported] == [
        (53, "entropy_collapse"),
        (70, "reward_hacking"),
    ]


def diagnosed(metrics_at, steps=30, **settings):
    """Return each finding's step and message by its name, for a healthy run with some changes."""
    settings = DiagnosisSettings(False, False, False, False, None, 32, True, steps, **settings)
    diagnostician = Diagnostician(settings)
    found = {}
    for step in range(1, steps + 1):
        row = {"step": step, "kl/coef": 0.1, "policy/lr": 1e-6, "rollout/responses": 32 * step}
        row |= {"reward/mean": 0.5 + 0.05 * (-1) ** step, "reward/std": 0.4}
        row |= {"reward/equal_fraction": 0.0}
        for finding in diagnostician.diagnose(row | metrics_at(step)):
            found[finding["name"]] = (step, finding["message"])
    return found


@pytest.mark.parametrize(
    ("metrics", "settings", "step"),
    [
        ({"kl/ref": 0.001}, {}, 20),
        ({"policy/move": 1e-7}, {}, 20),
        ({"kl/ref": 0.001}, {"idle_steps": 7}, 27),
        ({"kl/ref": 0.5}, {}, None),
        ({"policy/move": 0.01}, {}, None),
    ],
)
def test_a_policy_that_has_not_moved_is_told_to_change_the_rate(metrics, settings, step):
    found = diagnosed(lambda _: metrics, **settings)
    assert [when for when, _ in found.values()] == ([step] if step else [])
    assert all("optim.lr=auto" in message for _, message in found.values())


def test_a_policy_without_a_signal_is_not_told_to_change_the_rate():
    found = diagnosed(lambda _: {"kl/ref": 0.0, "reward/equal_fraction": 1.0})
    assert list(found) == ["equal_rewards"]


def test_a_policy_that_got_worse_is_told_to_lower_the_rate():
    def falling(step):
        return {"reward/mean": 0.1} if step > 10 else {}

    def evaluated(drop):
        return lambda step: {"eval/reward": 0.5 - drop * (step > 9), "eval/reward_stderr": 0.03}

    assert "Lower optim.lr" in diagnosed(falling)["got_worse"][1]
    assert "optim.lr below the 1e-06" in diagnosed(falling, has_auto_rate=True)["got_worse"][1]
    assert diagnosed(evaluated(0.2))["got_worse"][0] == 10
    assert not diagnosed(evaluated(0.1))


@pytest.mark.parametrize(("gain", "names"), [(0.0, ["kl_runaway"]), (0.1, [])])
def test_a_large_kl_is_no_fault_while_it_buys_right_answers(gain, names):
    found = diagnosed(lambda step: {"kl/ref": 2.0 * step, "reward/accuracy": gain * step}, steps=8)
    assert list(found) == names
