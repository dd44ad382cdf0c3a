"""One to four real ranks over gloo, in every mode, against one process."""

import json
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from rlhf.checkpoint.run_folder import read_log
from rlhf.kernels.cpu import linear
from tests.helpers import choosing, launching, tiny
from tests.helpers.rank_worker import run_scenario
from tests.helpers.running import Run, relative_error

pytestmark = pytest.mark.slow

# Five prompts divide among no number of ranks here. A large epsilon keeps Adam from turning
# rounding into a step.
COMMON = ["update.minibatches=2", "kl.coef=0.05", "optim.eps=1e-4"]
USER_CODE = "tests.helpers.rank_worker"
# The other algorithms differ from one of these only in what a single response's loss is.
ALGORITHMS = ("apo", "dapo", "dr_grpo", "m2po", "rebel", "reinforce_pp", "remax")
SMALL_GROUPS = ["rollout.samples=3", "eval.every=0"]
NARROW = ["algorithm.correction_floor=0.97", "algorithm.correction_cap=1.2"]
SCENARIOS = {
    "shared": [
        "model.name={tied}",
        "rollout.samples=2",
        "critic.warmup_steps=1",
        "critic.train_trunk=true",
        "run.steps=3",
        "kl.target=0.1",
    ],
    "ridge": [
        f"reward.function={USER_CODE}:first_token",
        "rollout.prompts=24",
        "run.steps=4",
        "eval.every=0",
    ],
    "carry_over": ["rollout.carry_over=true", "rollout.max_new_tokens=40", *SMALL_GROUPS],
    "auto_rate": ["optim.lr=auto", "rollout.prompts=11", "run.steps=3", "eval.every=0"],
    "separate": [
        "critic.kind=separate",
        "reward.model={classifier}",
        "parallel.offload=true",
        "update.epochs=2",
    ],
    "lora": [
        "critic.kind=separate",
        "model.lora.rank=2",
        "model.activation_checkpointing=true",
        "critic.warmup_steps=1",
    ],
    "idle_ranks": [
        "rollout.prompts=1",
        "rollout.samples=2",
        "eval.limit=1",
        "eval.rewards.short.function=builtin:length",
        "reward.model={classifier}",
    ],
    "unscored": [
        f"reward.function={USER_CODE}:uneven_reward",
        "reward.mask_unfinished=true",
        "rollout.prompts=11",
    ],
    "early_stop": ["update.epochs=6", "update.target_kl=0.002", "algorithm.loss.ratio_cap=1.02"],
    "user_code": [
        "algorithm=grpo",
        "rollout.samples=3",
        "eval.every=0",
        f"reward.function={USER_CODE}:place_in_group",
        f"algorithm.advantage.name={USER_CODE}:AgainstTheRowBefore",
        f"algorithm.loss.name={USER_CODE}:CentredByPosition",
    ],
    "sft": ["{sft}", "supervised.batch_size=2"],
    "reward_model": ["{reward_model}", "model.lora.rank=2"],
    "dpo": ["{dpo}"],
    "conversation": [
        f"env.name={USER_CODE}:Opening",
        "env.max_turn_tokens=2",
        "rollout.prompts=3",
        "rollout.samples=3",
    ],
    "cartpole": [
        *choosing.CARTPOLE,
        "kl.estimator=forward",
        "kl.placement=loss",
        "env.count=2",
        "run.steps=2",
    ],
    "pendulum": [*choosing.PENDULUM, "kl.estimator=reverse", "kl.placement=loss", "run.steps=2"],
    "shopping": [],
    "gdpo": [
        "algorithm=gdpo",
        f"+reward.terms.uneven.function={USER_CODE}:uneven_reward",
        "+reward.terms.length.function=builtin:length",
        "+reward.terms.length.weight=-0.5",
        "reward.unfinished_score=-1",
        *SMALL_GROUPS,
    ],
    "sapo": ["algorithm=sapo", "algorithm.correction=mask_geometric", *NARROW, *SMALL_GROUPS],
    "dppo": [
        "algorithm=dppo",
        "algorithm.loss.delta=0.002",
        "algorithm.correction=mask_token",
        *NARROW,
        *SMALL_GROUPS,
    ],
    "decoupled_gae": [
        "algorithm.advantage.critic_lam=1.0",
        "algorithm.advantage.length_alpha=0.5",
        "algorithm.correction=mask_product",
        *NARROW,
        "eval.every=0",
    ],
    "equal_rewards": [
        "algorithm=grpo",
        "kl.coef=0",
        "reward.function=tests.helpers.tiny:varied_for_some",
        *SMALL_GROUPS,
    ],
    "plain_path": ["model.name={bloom}"],
    "window": ["model.name={gemma2}", "algorithm.entropy_coef=0.01", "eval.every=0"],
    **{name: [f"algorithm={name}", "rollout.samples=3", "eval.every=0"] for name in ALGORITHMS},
}
SCENARIOS["carry_over"] += ["run.steps=3", "rollout.top_k=12", "rollout.stop=[a,b]"]
SCENARIOS["apo"] += ["kl.coef=0", "algorithm.loss.beta=0.1"]
# At 0.001 the cut-off splits a token that two responses share, and rounding picks one of them.
SCENARIOS["m2po"] += ["algorithm.loss.tau=0.0015", "update.epochs=2"]
AHEAD = ["rollout.max_staleness=2", "run.steps=5", "eval.every=2"]
RUNS_PER_LAUNCH = 8
BUDGETS = {1: 1, 2: 24, 3: 45, 4: 20}


class Case(NamedTuple):
    scenario: str
    ranks: int
    mode: str
    context: int = 1

    def __str__(self):
        return "-".join(map(str, self))

    @property
    def layout(self):
        return [
            f"parallel.mode={self.mode}",
            f"parallel.context={self.context}",
            f"update.microbatch_tokens={BUDGETS[self.ranks]}",
        ]


# To keep the suite short, only the scenarios that place models in different ways meet many layouts.
PLACEMENTS = ("shared", "separate", "lora")
ON_THREE = ("idle_ranks", "unscored", "user_code", "dpo", "cartpole", "m2po", "rebel", "dapo")
ON_TWO = ("early_stop", "sft", "conversation", "apo", "dr_grpo", "reinforce_pp", "remax")
CASES = [Case(name, 2, "fsdp2") for name in (*PLACEMENTS, "plain_path", "shopping", "auto_rate")]
CASES += [Case(name, 2, "ddp") for name in (*PLACEMENTS, *ON_TWO)]
CASES += [Case(name, 3, "fsdp2") for name in ("shared", *ON_THREE)]
CASES += [Case(name, 2, "ddp") for name in ("sapo", "dppo", "decoupled_gae")]
CASES += [
    Case("ridge", 2, "fsdp2", context=2),
    Case("ridge", 3, "ddp"),
    Case("carry_over", 3, "fsdp2"),
    Case("gdpo", 3, "fsdp2"),
    Case("equal_rewards", 3, "fsdp2"),
    Case("equal_rewards", 2, "ddp", context=2),
    Case("pendulum", 3, "fsdp2"),
    Case("pendulum", 2, "ddp"),
    Case("separate", 1, "fsdp2"),
    Case("shared", 3, "ddp"),
    Case("idle_ranks", 4, "ddp"),
    Case("conversation", 2, "ddp", context=2),
    Case("window", 2, "ddp", context=2),
    Case("reward_model", 2, "fsdp2", context=2),
    Case("lora", 4, "ddp", context=2),
    Case("idle_ranks", 4, "fsdp2", context=2),
    # With two key heads for four ranks, each is repeated.
    Case("shared", 4, "fsdp2", context=4),
    Case("dpo", 4, "ddp", context=4),
]


@pytest.fixture(scope="module")
def results(toy, tmp_path_factory):
    """The folder of every run. A scenario's yardstick has one process and one microbatch."""
    root = tmp_path_factory.mktemp("ranks")
    names = {family: tiny.save_model(root / family, family) for family in ("bloom", "gemma2")}
    names["tied"] = tiny.save_model(root / "tied", tie_word_embeddings=True)
    names["classifier"] = tiny.save_classifier(root / "classifier")
    names |= {stage: tiny.stage_of(toy, stage) for stage in ("sft", "reward_model", "dpo")}
    scenarios = SCENARIOS | {"shopping": [*choosing.shopping(root / "encoder"), "run.steps=2"]}

    def arguments(scenario, folder, *more):
        options = [option.format(**names) for option in scenarios[scenario]]
        return [*toy, *COMMON, *options, f"run.dir={root / folder}", *more]

    def saving(folder, *more):
        return arguments("shared", folder, "checkpoint.every=1", "checkpoint.keep=9", *more)

    jobs = {ranks: [] for ranks in BUDGETS}
    for case in CASES:
        jobs[case.ranks].append(arguments(case.scenario, str(case), *case.layout))
    jobs[2].append(arguments("lora", "bf16", "parallel.mode=fsdp2", "model.precision=bf16"))
    for mode, context in (("ddp", 1), ("fsdp2", 2)):
        layout = Case("shared", 2, mode, context).layout
        jobs[2].append(arguments("shared", f"ahead-{mode}", *layout, *AHEAD))
    for mode in ("ddp", "fsdp2"):
        layout = Case("shared", 3, mode).layout
        jobs[3] += [saving(f"resumed-{mode}", *layout, f"run.steps={n}") for n in (2, 3)]

    for scenario in SCENARIOS:
        run_scenario(arguments(scenario, f"{scenario}-yardstick"))
    for ranks, rank_jobs in jobs.items():
        # A few runs at a time stay within a launch's time limit on a busy machine.
        for start in range(0, len(rank_jobs), RUNS_PER_LAUNCH):
            (root / "jobs.json").write_text(json.dumps(rank_jobs[start : start + RUNS_PER_LAUNCH]))
            command = ["-m", USER_CODE, root / "jobs.json"]
            launching.run_ranks(ranks, command, RLHF_CACHE_DIR=str(root / f"cache-{ranks}"))
    return root


def run_of(results, *case):
    return Run(results / str(Case(*case)))


def assert_same_run(found, expected):
    def without_scores(run):
        """What a model has computed is compared in the metrics, which allow for rounding."""
        return [
            sample | {"reward": None, "extras": sample["extras"] | {"teacher_kl": None}}
            for sample in run.samples
        ]

    def weights(run):
        return {name: tensor for name, tensor in run.tensors().items() if "weight/" in name}

    assert without_scores(found) == without_scores(expected)
    for ours, theirs in zip(found.results, expected.results, strict=True):
        # A token on the edge of a clip range may fall either way.
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert relative_error(weights(found), weights(expected)) < 1e-5


def assert_same_traces(found, expected):
    traces = [read_log(run.path / "traces.jsonl") for run in (found, expected)]
    for ours, theirs in zip(*traces, strict=True):
        assert (ours["group"], ours["response"]) == (theirs["group"], theirs["response"])
        for token, expected_token in zip(ours["tokens"], theirs["tokens"], strict=True):
            assert token == pytest.approx(expected_token, abs=2e-3)


def assert_same_gradients(found, expected):
    ours, theirs = (load_file(run.path / "gradients.safetensors") for run in (found, expected))
    assert ours.keys() == theirs.keys()
    for part in {name.partition(".")[0] for name in theirs}:  # each update's policy and critic
        names = [name for name in theirs if name.startswith(f"{part}.")]
        if any(theirs[name].any() for name in names):
            pair = [{name: gradients[name] for name in names} for gradients in (ours, theirs)]
            assert relative_error(*pair) < 1e-5, part


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_layout_gives_the_same_samples_gradients_and_metrics(results, case):
    found = run_of(results, *case)
    expected = Run(results / f"{case.scenario}-yardstick")
    assert_same_run(found, expected)
    assert_same_traces(found, expected)
    assert_same_gradients(found, expected)
    exported = [load_file(next(run.path.glob("final/*.safetensors"))) for run in (found, expected)]
    assert relative_error(*exported) < 1e-5


def test_the_scenarios_reach_what_they_are_for(results):
    assert run_of(results, "ridge", 3, "ddp").column("critic/explained_variance")[-1] > 0.05
    early_stop = run_of(results, "early_stop", 2, "ddp")
    assert all(0 < count < 12 for count in early_stop.column("update/steps"))
    assert max(early_stop.column("policy/dropped_fraction")) > 0
    assert max(run_of(results, "m2po", 3, "fsdp2").column("policy/dropped_fraction")) > 0
    assert max(run_of(results, "dppo", 2, "ddp").column("policy/dropped_fraction")) > 0
    for name in ("sapo", "dppo", "decoupled_gae"):
        assert 0 < max(run_of(results, name, 2, "ddp").column("policy/masked_fraction")) < 1
    assert min(run_of(results, "unscored", 3, "fsdp2").column("reward/unscored")) > 0
    assert run_of(results, "shared", 3, "fsdp2").column("eval/prompts") == [5, 5]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.scenario in ("separate", "lora")], ids=str
)
def test_fsdp_shards_every_model_and_the_optimizer(results, case):
    parts = {"policy", "critic", "optimizer"}
    if case.scenario == "separate":
        parts |= {"reference", "reward"}
    # An adapter of rank 2 has only two rows to share out.
    most = 1 / min(case.ranks, 2) if case.scenario == "lora" else 1 / case.ranks
    for rank in range(case.ranks):
        held = json.loads((results / str(case) / f"held-{rank}.json").read_text())
        assert set(held) == parts
        for part in held.values():
            assert part["sharded"] == (case.mode == "fsdp2")
            assert part["share"] < most + 0.05 if case.mode == "fsdp2" else part["share"] == 1


@pytest.mark.skipif(not linear.is_available(), reason="oneDNN does not serve this processor")
@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_the_gradients_that_were_compared_came_through_the_cpu_kernels(results, mode):
    for rank in (0, 1):
        report = run_of(results, "shared", 2, mode).path / f"kernels-{rank}.json"
        replaced = set(json.loads(report.read_text()))
        assert {"q_proj", "mlp", "norm", "embed_tokens", "lm_head"} <= replaced


def trained_on(run, field):
    return [sample[field] for sample in run.samples if sample["split"] == "train"]


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_ranks_sample_ahead_within_the_bound_on_the_same_prompts(results, mode):
    ahead = Run(results / f"ahead-{mode}")
    assert 0 < max(ahead.column("rollout/staleness")) <= 2
    expected = trained_on(Run(results / "shared-yardstick"), "prompt")
    assert trained_on(ahead, "prompt")[: len(expected)] == expected


def test_sharded_lora_trains_in_bf16(results):
    run = Run(results / "bf16")
    assert run.column("kl/ref")[0] == 0
    assert run.column("policy/grad_norm")[-1] > 0


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_a_resume_on_the_same_ranks_is_bit_identical(results, mode):
    resumed = Run(results / f"resumed-{mode}")
    whole = run_of(results, "shared", 3, mode)
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)
