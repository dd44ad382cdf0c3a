"""The vLLM sampler against a loopback server. `scripts.check_vllm` does so with a real one."""

import re
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import launching, tiny
from tests.helpers.fake_vllm import FakeVllm, error
from tests.helpers.launching import TRAIN
from tests.helpers.running import Run

LORA = "model.lora.rank=2"
MOVING = [
    "optim.lr=2e-2",
    "rollout.temperature=0.7",
    "run.steps=3",
    "eval.every=0",
    "rollout.max_new_tokens=5",
]


@pytest.fixture
def serve(toy):
    servers = []

    def serve(folder=None):
        servers.append(
            FakeVllm(folder or toy[0].removeprefix("+recipe=").replace("toy.yaml", "model"))
        )
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()


def urls(*servers):
    return f"vllm.urls=[{','.join(server.url for server in servers)}]"


@pytest.mark.slow
@pytest.mark.parametrize("weights", [LORA, "model.lora.rank=0"])
def test_every_server_samples_from_each_new_version(runs, serve, weights):
    servers = serve(), serve()
    run = runs.train(urls(*servers), weights, *MOVING, "eval.every=3")
    assert max(run.column("policy/logprob_gap")) < 1e-4 < 1e-2 < abs(run.column("kl/ref")[-1])
    assert not list(run.path.glob("*served"))
    for server in servers:
        assert list(server.models) == ["base"]
        names = list(dict.fromkeys(request["model"] for request in server.sampling_requests()))
        assert [name.rpartition("-")[2] for name in names] == (
            ["0", "1", "2", "3"] if weights == LORA else ["base"]
        )


@pytest.mark.slow
def test_a_request_holds_token_ids_and_every_setting_and_old_adapters_are_unloaded(runs, serve):
    server, held = serve(), []
    server.interfere = lambda *_: held.append(len(server.models))
    runs.train(urls(server), LORA, *MOVING)
    request = server.sampling_requests()[0]
    assert request["prompt"][0][:2] == [tiny.BOS, len(tiny.SPECIAL) + 1]
    plain = {
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "min_tokens": 0,
        "temperature": 0.7,
    }
    assert request == request | plain | {"stop_token_ids": [tiny.EOS], "max_tokens": 5}
    assert max(held) == 2


@pytest.mark.slow
@pytest.mark.parametrize("weights", [LORA, "model.lora.rank=0"])
def test_weights_that_did_not_take_effect_stop_the_run(runs, serve, weights):
    server = serve()
    server.takes_effect = False
    assert "still serves old weights" in runs.refusal(urls(server), weights, *MOVING)


@pytest.mark.slow
def test_full_weights_go_in_the_servers_dtype_and_old_versions_are_removed(runs, serve):
    server = serve()
    sent = []

    def pose_as_bf16(route, body):
        if route.startswith("/server_info"):
            return 200, {
                "vllm_config": {"model_config": {"dtype": "torch.bfloat16"}},
                "vllm_env": {},
            }
        if route == "/collective_rpc":
            folder = Path(body["kwargs"]["weights_path"])
            assert len(list(folder.parent.iterdir())) <= 2
            sent.append(load_file(folder / "model.safetensors"))
        return None

    server.interfere = pose_as_bf16
    runs.train(urls(server), *MOVING, "vllm.retries=0")
    assert len(sent) == 3
    assert {(w.ndim, w.dtype) for w in sent[-1].values()} == {
        (2, torch.bfloat16),
        (1, torch.float32),
    }


@pytest.mark.parametrize("can_preempt", [True, False])
def test_a_prefix_cache_that_was_not_reset_is_noticed(runs, serve, can_preempt):
    def reset_only_by_force(route, _):
        if route.startswith("/reset_prefix_cache"):
            return 200, {"success": can_preempt and "reset_running_requests=true" in route}
        return None

    server = serve()
    server.interfere = reset_only_by_force
    run = runs.train(urls(server), *MOVING, "run.steps=1", status=0 if can_preempt else 1)
    assert ("could not reset its prefix cache" in run.output) != can_preempt
    assert bool(server.sampling_requests()) == can_preempt


def test_a_response_ends_at_any_of_more_stop_strings_than_the_server_takes(runs, serve):
    server = serve()
    server.tells_settings = False
    options = ["rollout.stop=[zz,yy,xx,ww,a,b,c]", "run.steps=1", "rollout.max_new_tokens=12"]
    run = runs.train(urls(server), LORA, *MOVING, *options)
    assert {len(request["stop"]) for request in server.sampling_requests()} == {4}
    assert "stop" in {sample["ending"] for sample in run.samples}
    assert not any({"a", "b", "c"} & set(sample["response"].split()[:-1]) for sample in run.samples)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, ["model.lora.rank=17"], "up to rank 16. Start it with .* --max-lora-rank 32"),
        ({"max_lora_rank": None}, [LORA], "no new adapters. .* --enable-lora"),
        ({"max_logprobs": 1}, [], "--max-logprobs 5"),
        ({"max_model_len": 5}, [], r"5-token context of .* \(--max-model-len\)"),
        ({}, ["rollout.temperature=2.5"], "from 0.01 to 2, and rollout.temperature is 2.5"),
        ({}, ["eval.temperature=0.001"], "from 0.01 to 2, and eval.temperature"),
    ],
)
def test_what_a_server_would_refuse_is_refused_before_the_run(
    runs, serve, settings, options, message
):
    server = serve()
    vars(server).update(settings)
    assert re.search(message, runs.refusal(urls(server), *MOVING, *options, name="run"))
    assert not (runs.folder / "run").exists()


def test_a_failed_load_is_named_at_once_unless_the_engine_died_of_it(runs, serve):
    server = serve()
    server.tells_settings, server.max_lora_rank = False, 1
    assert "500: LoRA rank 2 is greater than max_lora_rank 1" in runs.refusal(urls(server), LORA)
    assert [route for route, _ in server.requests].count("/v1/load_lora_adapter") == 1

    faults = {"/collective_rpc": error(500, "EngineCore died"), "/health": (503, None)}
    server.interfere = lambda route, _: faults.pop(route, None)
    assert runs.train(urls(server), *MOVING, "run.steps=1").column("step") == [1]
    faults["/collective_rpc"] = error(500, "Cannot find any model weights")
    assert "500: Cannot find any model weights" in runs.refusal(urls(server), *MOVING)


def test_an_adapter_on_experts_is_declared_and_its_flags_are_named(runs, serve, tmp_path):
    model = tiny.save_model(tmp_path / "experts", "mixtral")
    server = serve(model)
    options = [urls(server), f"model.name={model}", "model.lora.rank=8", *MOVING, "run.steps=2"]
    assert "--max-lora-rank 16 --enable-mixed-moe-lora-format" in runs.refusal(*options)
    server.takes_stacked_experts = True
    assert max(runs.train(*options).column("policy/logprob_gap")) < 1e-4


def test_untempered_logprobs_and_another_model_are_named(runs, serve, tmp_path):
    server = serve()
    server.tempers = False
    assert "--logprobs-mode processed_logprobs" in runs.refusal(urls(server), LORA, *MOVING)
    other = serve(tiny.save_model(tmp_path / "other", seed=3))
    assert "serves another model" in runs.refusal(urls(other), LORA, *MOVING)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [LORA, "model.lora.rank=0"])
def test_a_server_that_restarts_gets_the_weights_again(runs, serve, weights):
    options = [weights, *MOVING, "rollout.max_rows=1"]
    server = serve()

    def restart_in_the_second_step(route, body):
        if body.get("logprobs") == 0 and len(server.sampling_requests()) == 8:
            server.restart()
            return "hang up"
        return None

    server.interfere = restart_in_the_second_step
    runs.train(urls(server), *options).assert_identical(runs.train(urls(serve()), *options))


@pytest.mark.slow
def test_a_hang_and_an_error_are_tried_again_and_a_dead_server_stops_the_run(runs, serve):
    server = serve()
    faults = [lambda: time.sleep(1.5), lambda: (500, "busy")]
    server.interfere = lambda _, body: (
        faults.pop()() if faults and body.get("logprobs") == 0 else None
    )
    options = [urls(server), LORA, *MOVING, "vllm.timeout_seconds=1", "vllm.retries=2"]
    assert runs.train(*options, name="run").column("step") == [1, 2, 3]
    server.interfere = lambda _, body: "hang up" if body.get("logprobs") == 0 else None
    failed = runs.train(*options, "run.steps=5", "rollout.max_staleness=1", name="run", status=1)
    assert f"{server.url} could not be reached" in failed.output
    assert failed.checkpoints[-1].name == "step-000003"
    assert "Start vLLM first" in runs.refusal(
        f"vllm.urls=[http://127.0.0.1:{launching.free_port()}]"
    )


@pytest.mark.slow
def test_two_sharded_ranks_run_ahead_on_a_server(runs, serve):
    server = serve()
    options = [
        urls(server),
        LORA,
        *MOVING,
        "run.steps=5",
        "eval.every=2",
        "rollout.max_staleness=2",
    ]
    arguments, path = runs.arguments(*options, "parallel.mode=fsdp2")
    launching.run_ranks(2, [*TRAIN, *arguments])
    assert 0 < max(Run(path).column("rollout/staleness")) <= 2
    assert list(server.models) == ["base"]
