"""Loading, saving and resuming in shards, on real ranks over gloo."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.helpers import launching, tiny
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.running import ROOT, Run, relative_error, trainer_for
from tests.release.test_stored_formats import assert_reproduces

pytestmark = pytest.mark.slow

RELEASE = ROOT / "tests/fixtures/release-0.1.0"
SHARDED = "parallel.mode=fsdp2"
HYBRID = [SHARDED, "parallel.shard_ranks=2"]
BACKGROUND = "checkpoint.background=true"
# What `accelerate launch` sets for FSDP2.
LAUNCHER = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
}


def launch(root, ranks, jobs, **environment):
    """A job without working folders of its own runs in `root`."""
    jobs = [job if isinstance(job, tuple) else ([root] * ranks, job) for job in jobs]
    (root / "jobs.json").write_text(json.dumps(jobs, default=str))
    worker = ["-m", "tests.distributed.shard_worker", root / "jobs.json"]
    launching.run_ranks(ranks, worker, **environment)


@pytest.fixture(scope="module")
def root(toy, tmp_path_factory):
    """A folder of runs, made in as few launches as possible."""
    root = tmp_path_factory.mktemp("shards")
    shutil.copytree(RELEASE, root, dirs_exist_ok=True)
    # Its experts are stacked on loading, and three of them divide by no number of ranks here.
    model = tiny.save_model(root / "experts", "mixtral", num_local_experts=3)
    nodes = [root / "node0", root / "node1"]
    for node in nodes:
        node.mkdir()

    def job(folder, steps, *overrides):
        # A large epsilon keeps Adam from turning rounding into a step.
        options = [f"model.name={model}", "optim.eps=1e-4", "eval.every=0", "checkpoint.every=1"]
        options += ["update.microbatch_tokens=30", f"run.steps={steps}", f"run.dir={folder}"]
        return [*toy, *options, *overrides]

    def train_alone(arguments):
        with trainer_for(arguments) as trainer:
            trainer.run()

    train_alone(job(root / "alone", 3))
    launch(
        root,
        4,
        [job("hybrid", 3, *HYBRID, BACKGROUND), job("moved", 1, SHARDED), job("back", 2, *HYBRID)],
        **LAUNCHER,
    )
    server = FakeVllm(model)
    served = [f"vllm.urls=[{server.url}]", "rollout.max_new_tokens=3", "optim.lr=2e-2"]
    launch(
        root,
        2,
        [
            job("served", 2, SHARDED, *served),
            job("moved", 2, "parallel.mode=ddp", BACKGROUND),
            job("moved", 3, SHARDED),
            (nodes, job("run", 2, SHARDED, BACKGROUND)),
            (nodes, job("run", 3, SHARDED, BACKGROUND)),
            ["+recipe=stored/lora_ppo/config.yaml", "run.steps=3", SHARDED],
        ],
    )
    server.stop()
    train_alone(job(root / "back", 3))
    return root


@pytest.mark.parametrize("folder", ["hybrid", "moved", "back", "node0/run"])
def test_a_run_ends_as_one_process_does_wherever_it_was_saved_and_resumed(root, folder):
    run = Run(root / folder)
    alone = Run(root / "alone")
    assert run.samples == alone.samples
    for kind in ("weight/", "exp_avg/", "exp_avg_sq/", "step/"):
        ours, theirs = (
            {key: value for key, value in each.tensors().items() if key.startswith(kind)}
            for each in (run, alone)
        )
        assert relative_error(ours, theirs) < (1e-5 if kind == "weight/" else 1e-3)
    assert len(list(run.path.glob("final/*.safetensors"))) == (1 if folder == "back" else 3)
    exports = [
        AutoModelForCausalLM.from_pretrained(each.path / "final").state_dict()
        for each in (run, alone)
    ]
    assert relative_error(*exports) < 1e-5


@pytest.mark.parametrize(
    ("checkpoint", "ranks"),
    [("hybrid/checkpoints/step-000003", 4), ("moved/checkpoints/step-000002", 2)],
)
def test_each_rank_writes_a_like_share_and_nothing_is_written_twice(root, checkpoint, ranks):
    names = sorted(file.name for file in (root / checkpoint).iterdir())
    assert names == ["state.json", *(f"tensors-{rank:03d}.safetensors" for rank in range(ranks))]
    files = [load_file(root / checkpoint / name) for name in names[1:]]
    counts = [sum(map(torch.numel, file.values())) for file in files]
    assert sum(counts) == sum(map(torch.numel, Run(root / "alone").tensors().values()))
    # The ridge critic is one matrix, which grows with the model's width alone.
    shares = [sum(t.numel() for key, t in file.items() if "ridge/" not in key) for file in files]
    assert max(shares) < 2 * min(shares)


def test_a_node_that_does_not_see_the_folder_writes_nothing(root):
    assert not list((root / "node1").rglob("*.safetensors"))
    assert not list((root / "node1").rglob("checkpoints"))


def test_a_server_samples_from_the_full_weights_that_sharded_ranks_wrote(root):
    run = Run(root / "served")
    assert max(run.column("policy/logprob_gap")) < 1e-4 < 1e-2 < abs(run.column("kl/ref")[-1])


def test_a_run_that_release_0_1_stored_resumes_on_two_sharded_ranks(root):
    expected = json.loads((RELEASE / "expected.json").read_text())["lora_ppo"]["step_3"]
    assert_reproduces(Run(root / "stored/lora_ppo").metrics[-1], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [(HYBRID, "must divide the number of ranks"), (HYBRID[1:], "needs parallel.mode=fsdp2")],
)
def test_groups_that_cannot_be_formed_are_refused(runs, options, message):
    assert message in runs.refusal(*options)
