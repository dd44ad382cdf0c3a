"""One, two and three real ranks over gloo, with DDP and FSDP2, against one process."""

import json
import signal
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from rlhf.config.recipes import algorithm_files
from rlhf.distributed.balance import deal_to_ranks
from rlhf.kernels.cpu import linear
from tests.helpers import choosing, launching, tiny
from tests.helpers.launching import TRAIN, torchrun
from tests.helpers.rank_worker import run_scenario
from tests.helpers.running import ROOT, Run, relative_error

# Five prompts divide by neither two nor three. A large epsilon keeps Adam from turning rounding into a step.
COMMON = ["update.minibatches=2", "kl.coef=0.05", "optim.eps=1e-4"]
SCENARIOS = {
    "shared": [
        "model.name={tied}",
        "rollout.samples=2",
        "critic.warmup_steps=1",
        "critic.train_trunk=true",
        "run.steps=3",
        "kl.target=0.1",
    ],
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
        "reward.model={classifier}",
    ],
    "unscored": [
        "reward.function=tests.helpers.rank_worker:uneven_reward",
        "reward.mask_unfinished=true",
        "rollout.prompts=11",
    ],
    "early_stop": ["update.epochs=6", "update.target_kl=0.002", "algorithm.loss.ratio_cap=1.02"],
    "sft": ["{sft}", "supervised.batch_size=2"],
    "reward_model": ["{reward_model}", "model.lora.rank=2"],
    "dpo": ["{dpo}"],
    "conversation": [
        "env.name=tests.rollout.test_multi_turn:Echo",
        "env.max_turn_tokens=2",
        "rollout.prompts=2",
    ],
    "cartpole": [
        *choosing.CARTPOLE,
        "kl.estimator=forward",
        "kl.placement=loss",
        "env.count=2",
        "run.steps=2",
    ],
    "shopping": [],
    "plain_path": ["model.name={bloom}"],
    **{
        name: [f"algorithm={name}", "rollout.samples=3"]
        for name in algorithm_files()
        if name != "ppo"
    },
}
SCENARIOS["apo"] += ["kl.coef=0", "algorithm.loss.beta=0.1"]
SCENARIOS["m2po"] += ["algorithm.loss.tau=0.001", "update.epochs=2"]
STAGES = ("sft", "reward_model", "dpo")
LAYOUTS = [(1, "fsdp2"), (2, "ddp"), (2, "fsdp2"), (3, "ddp"), (3, "fsdp2")]
EVERYWHERE = ("shared", "separate", "lora")
# To keep the suite short, any other scenario meets one layout of each mode, and an algorithm one of those.
CASES = [(name, *layout) for name in EVERYWHERE for layout in LAYOUTS]
CASES += [
    (name, *layout)
    for name in SCENARIOS
    if name not in (*EVERYWHERE, *algorithm_files())
    for layout in LAYOUTS[1::3]
]
CASES += [
    (name, *LAYOUTS[4 if name in ("m2po", "rebel") else 1])
    for name in algorithm_files()
    if name != "ppo"
]
AHEAD = ["rollout.max_staleness=2", "run.steps=5", "eval.every=2"]
BUDGETS = {1: 1, 2: 24, 3: 45}


@pytest.fixture(scope="module")
def results(toy, tmp_path_factory):
    """The folder of each scenario's run in each layout. The yardstick has one process and one microbatch."""
    root = tmp_path_factory.mktemp("ranks")
    names = {
        "tied": tiny.save_model(root / "tied", tie_word_embeddings=True),
        "classifier": tiny.save_classifier(root / "rm"),
        "bloom": tiny.save_model(root / "bloom", "bloom"),
    }

    names |= {stage: tiny.stage_of(toy, stage) for stage in STAGES}

    scenarios = SCENARIOS | {"shopping": [*choosing.shopping(root / "encoder"), "run.steps=2"]}

    def arguments(scenario, folder, *more):
        return [
            *toy,
            *COMMON,
            *(o.format(**names) for o in scenarios[scenario]),
            f"run.dir={root / folder}",
            *more,
        ]

    def saved_sharded(folder, *more):
        return arguments("shared", folder, "checkpoint.every=1", "checkpoint.keep=9", *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLHF_CACHE_DIR", str(root / "cache"))
        for scenario in SCENARIOS:
            run_scenario(arguments(scenario, f"{scenario}-yardstick"))
    run_scenario(saved_sharded("one-then-two", "run.steps=2"))
    for ranks, budget in BUDGETS.items():
        jobs = [
            arguments(
                s,
                f"{s}-{ranks}-{mode}",
                f"parallel.mode={mode}",
                f"update.microbatch_tokens={budget}",
            )
            for s, count, mode in CASES
            if count == ranks
        ]
        if ranks == 2:
            jobs += [saved_sharded("one-then-two", "parallel.mode=fsdp2")]
            jobs += [saved_sharded("two-then-one", "parallel.mode=fsdp2", "run.steps=2")]
            jobs += [
                arguments("shared", f"ahead-{m}", f"parallel.mode={m}", *AHEAD)
                for m in ("ddp", "fsdp2")
            ]
            jobs += [arguments("lora", "bf16", "parallel.mode=fsdp2", "model.precision=bf16")]
        if ranks == 3:
            for mode in ("ddp", "fsdp2"):
                layout = [f"parallel.mode={mode}", f"update.microbatch_tokens={budget}"]
                jobs += [
                    saved_sharded(f"resumed-{mode}", *layout, f"run.steps={steps}")
                    for steps in (1, 2, 3)
                ]
        (root / "jobs.json").write_text(json.dumps(jobs))
        cache = str(root / f"cache-{ranks}")
        launching.run_ranks(
            ranks, ["-m", "tests.helpers.rank_worker", root / "jobs.json"], RLHF_CACHE_DIR=cache
        )
    run_scenario(saved_sharded("two-then-one"))
    return root


def assert_same_run(found, expected):
    def without_reward(run):
        return [sample | {"reward": None} for sample in run.samples]

    assert without_reward(found) == without_reward(expected)
    for ours, theirs in zip(found.results, expected.results, strict=True):
        # A token on the edge of a clip range may fall either way.
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert (
        relative_error(
            *({k: v for k, v in r.tensors().items() if "weight/" in k} for r in (found, expected))
        )
        < 1e-5
    )


@pytest.mark.parametrize(("scenario", "ranks", "mode"), CASES)
def test_every_layout_gives_the_same_samples_gradients_and_metrics(results, scenario, ranks, mode):
    found, expected = (
        Run(results / f"{scenario}-{ranks}-{mode}"),
        Run(results / f"{scenario}-yardstick"),
    )
    assert_same_run(found, expected)
    ours, theirs = (load_file(run.path / "gradients.safetensors") for run in (found, expected))
    assert ours.keys() == theirs.keys()
    for part in {name.partition(".")[0] for name in theirs}:  # each update's policy and critic
        pair = [
            {k: v for k, v in gradients.items() if k.startswith(part + ".")}
            for gradients in (ours, theirs)
        ]
        if any(value.any() for value in pair[1].values()):
            assert relative_error(*pair) < 1e-5, part
    exported = [load_file(next(run.path.glob("final/*.safetensors"))) for run in (found, expected)]
    assert relative_error(*exported) < 1e-5


def test_the_scenarios_reach_what_they_are_for(results):
    assert all(0 < count < 12 for count in Run(results / "early_stop-2-ddp").column("update/steps"))
    assert max(Run(results / "early_stop-2-ddp").column("policy/dropped_fraction")) > 0
    assert max(Run(results / "m2po-3-fsdp2").column("policy/dropped_fraction")) > 0
    assert min(Run(results / "unscored-2-ddp").column("reward/unscored")) > 0
    assert Run(results / "shared-3-fsdp2").column("eval/prompts") == [5, 5]


@pytest.mark.parametrize("scenario", ["separate", "lora"])
@pytest.mark.parametrize(("ranks", "mode"), LAYOUTS)
def test_fsdp_shards_every_model_and_the_optimizer(results, scenario, ranks, mode):
    for rank in range(ranks):
        held = json.loads(
            (results / f"{scenario}-{ranks}-{mode}" / f"held-{rank}.json").read_text()
        )
        assert set(held) == {"policy", "critic", "optimizer"} | (
            {"reference", "reward"} if scenario != "lora" else set()
        )
        for part in held.values():
            assert part["sharded"] == (mode == "fsdp2")
            # A rank-2 adapter has two rows to share out.
            most = 0.5 if (scenario, ranks) == ("lora", 3) else 1 / ranks
            assert part["share"] < most + 0.05 if mode == "fsdp2" else part["share"] == 1


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
@pytest.mark.skipif(not linear.is_available(), reason="oneDNN does not serve this processor")
@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_the_gradients_that_were_compared_came_through_the_cpu_kernels(results, mode):
    for rank in (0, 1):
        replaced = json.loads((results / f"shared-2-{mode}" / f"kernels-{rank}.json").read_text())
        assert {"q_proj", "mlp", "norm", "embed_tokens", "lm_head"} <= set(replaced)


def test_ranks_sample_ahead_within_the_bound_on_the_same_prompts(results, mode):
    runs = Run(results / f"ahead-{mode}"), Run(results / "shared-yardstick")
    assert 0 < max(runs[0].column("rollout/staleness")) <= 2
    found, expected = (
        [sample["prompt"] for sample in run.samples if sample["split"] == "train"] for run in runs
    )
    assert found[: len(expected)] == expected


def test_sharded_lora_trains_in_bf16(results):
    run = Run(results / "bf16")
    assert run.column("kl/ref")[0] == 0
    assert run.column("policy/grad_norm")[-1] > 0


@pytest.mark.parametrize("folder", ["one-then-two", "two-then-one"])
def test_a_run_resumes_on_another_number_of_ranks(results, folder):
    found, expected = Run(results / folder), Run(results / "shared-yardstick")
    assert [s["response"] for s in found.samples if s["split"] == "train"] == [
        s["response"] for s in expected.samples if s["split"] == "train"
    ]
    assert found.results[-1] == pytest.approx(expected.results[-1], rel=1e-3, abs=1e-4)
    assert relative_error(found.tensors(), expected.tensors()) < 1e-5


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_a_resume_on_the_same_ranks_is_bit_identical(results, mode):
    resumed, whole = Run(results / f"resumed-{mode}"), Run(results / f"shared-3-{mode}")
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)


def test_ranks_get_about_equal_tokens_however_the_lengths_fall():
    lengths = [400, 390, *[20] * 40]
    shares = deal_to_ranks(dict(enumerate(lengths)), 2)
    first, second = (sum(lengths[row] for row in share) for share in shares)
    assert abs(first - second) <= 20
    assert shares[0] + shares[1] == list(range(len(lengths)))


def test_two_launchers_train_together_as_two_nodes(runs):
    arguments, path = runs.arguments(*COMMON, "wandb.mode=offline")
    port = launching.free_port()
    with ExitStack() as stack:
        launchers = [torchrun(1, "--nnodes=2", f"--node-rank={node}", port=port) for node in (0, 1)]
        nodes = [
            stack.enter_context(launching.started([*launcher, *TRAIN, *arguments]))
            for launcher in launchers
        ]
        outputs = [launching.finish(node) for node in nodes]
    assert "2 ranks with ddp" in outputs[0]
    assert "step" not in outputs[1]
    assert len(list(path.glob("wandb/offline-run-*"))) == 1
    assert_same_run(Run(path), runs.train(*COMMON))


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_our_accelerate_configs_launch_what_they_say(runs, mode):
    arguments, path = runs.arguments("model.precision=fp32")
    launcher = [
        "-m",
        "accelerate.commands.launch",
        f"--config_file={ROOT}/configs/launch/{mode}.yaml",
    ]
    address = [
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={launching.free_port()}",
    ]
    assert f"2 ranks with {mode}" in launching.run([*launcher, *address, *TRAIN, *arguments])
    assert Run(path).column("step") == [0, 1, 2]


def test_accelerate_starting_one_cpu_process_for_two_is_refused(runs):
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", "2"]
    assert "started one process, not several" in launching.run(
        [*launcher, *TRAIN, *runs.arguments()[0]], status=1
    )


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "FSDP1"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "fp16"),
    ],
)
def test_an_unsupported_launch_mode_is_refused_by_name(runs, monkeypatch, environment, name):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert name in runs.refusal()


def test_a_signal_to_one_rank_saves_and_stops_all(runs):
    arguments, path = runs.arguments(
        "run.steps=9999", "parallel.mode=fsdp2", "eval.every=0", "checkpoint.every=9999"
    )
    with launching.ranks(2, [*TRAIN, *arguments]) as ranks:
        launching.wait_for_step(path, 2, ranks[0])
        ranks[1].terminate()
        for rank in ranks:
            launching.finish(rank, 128 + signal.SIGTERM)
    assert Run(path).checkpoints[-1].name == f"step-{Run(path).column('step')[-1]:06d}"


def test_a_dead_rank_ends_the_others_with_a_message_and_the_run_resumes(runs):
    arguments, path = runs.arguments("run.steps=9999", "checkpoint.every=2", name="run")
    with launching.ranks(2, [*TRAIN, *arguments]) as (survivor, victim):
        launching.wait_for_step(path, 3, survivor)
        victim.kill()
        output = launching.finish(survivor, 1)
    assert "lost contact with another rank" in output
    assert "Traceback" not in output
    steps = Run(path).column("step")[-1] + 1
    assert runs.train(f"run.steps={steps}", name="run").column("step") == list(range(steps + 1))


def test_a_bad_reward_on_one_rank_stops_all_with_its_message_and_a_checkpoint(runs):
    arguments, path = runs.arguments(
        "run.steps=5", "reward.function=tests.helpers.rank_worker:fails_on_rank_one"
    )
    assert all(
        "returned NaN" in output
        for output in launching.run_ranks(2, [*TRAIN, *arguments], status=2)
    )
    assert [checkpoint.name for checkpoint in Run(path).checkpoints] == ["step-000002"]
