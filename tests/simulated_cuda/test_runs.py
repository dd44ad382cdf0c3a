"""Whole runs on the simulated device, against the CPU's float32 run."""

import json

import pytest

from tests.distributed.test_ranks import COMMON, assert_same_run
from tests.helpers import launching, tiny
from tests.helpers.running import Run, relative_error, trainer_for
from tests.simulated_cuda import guard
from tests.simulated_cuda.jobs import OVERFLOWING_SCALE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(guard.obstacle() is not None, reason=str(guard.obstacle())),
]

SMALL = ["rollout.prompts=3", "rollout.samples=2", "rollout.max_new_tokens=6", "eval.limit=2"]
SCENARIOS = {
    "ppo": ["critic.kind=separate", "reward.model={classifier}", "eval.every=0"],
    "lora": ["model.name={qwen2}", "model.lora.rank=2", "model.activation_checkpointing=true"],
    "ahead": ["algorithm=grpo", "algorithm.entropy_coef=0.01", "rollout.max_staleness=1"],
    "conversation": ["env.name=tests.rollout.test_multi_turn:Echo", "env.max_turn_tokens=2"],
    "context": ["parallel.offload_activations=true", "rollout.samples=3"],
    "experts": ["model.name={mixtral}"],
    "distill": [
        "algorithm=distill",
        "teacher.name={qwen2}",
        "teacher.form=full",
        "parallel.offload=true",
    ],
    "sft": ["{sft}"],
    "reward_model": ["{reward_model}"],
    "dpo": ["{dpo}"],
    "rate": ["optim.lr=auto", "eval.every=0"],
}
LATER = ("context", "rate")
# A case is a scenario, the number of ranks, the parallel mode and the precision.
FLOAT32 = [(scenario, 1, "ddp", "fp32") for scenario in SCENARIOS if scenario not in LATER]
FLOAT32 += [("lora", 2, "ddp", "fp32"), ("ppo", 2, "fsdp2", "fp32")]
FLOAT32 += [("context", 2, "fsdp2", "fp32")]
BF16 = [(scenario, 1, "ddp", "bf16") for scenario in ("ppo", "lora", "experts", "distill")]
BF16 += [("ppo", 2, "fsdp2", "bf16")]
# With `auto`, the card is a T4.
FP16 = [("rate", 1, "ddp", "auto"), ("ppo", 2, "fsdp2", "auto"), ("dpo", 1, "ddp", "fp16")]
RESUMED = [("ppo", 1, "ddp", "fp32"), *FP16[:2]]


def folder_name(case):
    return "-".join(map(str, case))


@pytest.fixture(scope="module")
def results(toy, tmp_path_factory):
    """The folder that holds each case's run, and each scenario's run on the CPU."""
    root = tmp_path_factory.mktemp("simulated")
    names = {family: tiny.save_model(root / family, family) for family in ("qwen2", "mixtral")}
    names |= {stage: tiny.stage_of(toy, stage) for stage in ("sft", "reward_model", "dpo")}
    names["classifier"] = tiny.save_classifier(root / "classifier")

    def arguments(scenario, folder):
        options = [option.format(**names) for option in SCENARIOS[scenario]]
        return [*toy, *COMMON, *SMALL, *options, f"run.dir={root / folder}"]

    for scenario in SCENARIOS:
        with trainer_for(arguments(scenario, f"{scenario}-cpu")) as trainer:
            trainer.run()
    jobs = {1: [], 2: []}
    for case in FLOAT32 + BF16 + FP16:
        scenario, ranks, mode, precision = case
        job = [*arguments(scenario, folder_name(case)), "hardware=gpu", f"parallel.mode={mode}"]
        job += [f"model.precision={precision}", "update.microbatch_tokens=48"]
        if scenario == "context":
            job.append("parallel.context=2")
        if case == FP16[0]:
            job.append("run.deterministic=true")
            jobs[ranks].append([*job, f"run.dir={root / 'unbroken'}"])
        if case in RESUMED:
            jobs[ranks].append([*job, "run.steps=1"])
            job = [*job, "model.precision=auto"]  # A stored run keeps its own.
        jobs[ranks].append(job)
    guard.build()
    for ranks, rank_jobs in jobs.items():
        (root / "jobs.json").write_text(json.dumps(rank_jobs))
        command = ["-m", "tests.simulated_cuda", "tests.simulated_cuda.jobs", root / "jobs.json"]
        for output in launching.run_ranks(ranks, command):
            assert "plain path" not in output
    return root


def after_training(run):
    return [row for row in run.results if "policy/grad_norm" in row]


@pytest.mark.parametrize("case", FLOAT32, ids=folder_name)
def test_float32_gives_the_cpus_run(results, case):
    assert_same_run(Run(results / folder_name(case)), Run(results / f"{case[0]}-cpu"))


@pytest.mark.parametrize("case", BF16, ids=folder_name)
def test_bf16_stays_near_the_cpus_run(results, case):
    run = Run(results / folder_name(case))
    first = after_training(run)[0]
    expected = after_training(Run(results / f"{case[0]}-cpu"))[0]
    # Rounding may tip a token, after which that response is another.
    for name in ("policy/entropy", "policy/grad_norm"):
        assert first[name] == pytest.approx(expected[name], rel=0.25)
    assert max(run.column("policy/logprob_gap")) < 0.1


@pytest.mark.parametrize("case", FP16, ids=folder_name)
def test_fp16_follows_the_cpus_run_through_an_overflow(results, case):
    run, expected = Run(results / folder_name(case)), Run(results / f"{case[0]}-cpu")
    assert max(run.column("update/loss_scale")) < OVERFLOWING_SCALE
    assert not any(run.column("update/skipped"))
    assert [row["response"] for row in run.samples] == [row["response"] for row in expected.samples]
    for name in ("policy/grad_norm", "critic/grad_norm", "policy/lr", "train/grad_norm"):
        assert run.column(name) == pytest.approx(expected.column(name), rel=0.01)
    ours, theirs = (
        {k: v for k, v in each.tensors().items() if k.startswith("exp_avg/")}
        for each in (run, expected)
    )
    assert relative_error(ours, theirs) < 0.01


def test_a_resume_in_fp16_is_exact_and_keeps_the_loss_scale(results):
    Run(results / folder_name(FP16[0])).assert_identical(Run(results / "unbroken"))
