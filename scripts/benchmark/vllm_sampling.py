"""Sampling alone with a vLLM server on loopback, a step's prompts in one request."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from scripts.benchmark.workload import (
    Recorder,
    Result,
    Workload,
    count_response_tokens,
    peak_resident_bytes,
    run_worker,
)

HOST = "127.0.0.1"
START_SECONDS = 900
# Without these vLLM looks for outside addresses.
LOCAL_ONLY = {
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


def request(port: int, path: str, body: dict[str, Any] | None = None) -> bytes:
    with closing(HTTPConnection(HOST, port)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        raise RuntimeError(f"vLLM answered {path} with {response.status}: {content.decode()}")
    return content


def sample(
    port: int, prompts: list[list[int]], samples: int, max_new_tokens: int
) -> list[list[int]]:
    # No log-probs and no seed for the request: either would slow vLLM's sampler.
    body = {
        "prompt": prompts,
        "n": samples,
        "max_tokens": max_new_tokens,
        "temperature": 1.0,
        "return_token_ids": True,
    }
    return [
        choice["token_ids"]
        for choice in json.loads(request(port, "/v1/completions", body))["choices"]
    ]


def launch(
    workload: Workload,
    port: int,
    max_length: int,
    python: Path,
    flags: Sequence[str],
    variables: dict[str, str],
) -> subprocess.Popen[bytes]:
    folder = workload.model
    if not Path(folder).is_dir():  # the server runs offline
        patterns = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
        folder = snapshot_download(folder, allow_patterns=patterns, ignore_patterns="*/*")
    options = {
        "model": folder,
        "host": HOST,
        "port": port,
        "dtype": workload.dtype,
        "seed": workload.seed,
        "max-model-len": max_length,
        "generation-config": "vllm",
    }
    command = [
        str(python),
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--disable-log-stats",
        *flags,
    ]
    command += [f"--{name}={value}" for name, value in options.items()]
    environment = os.environ | LOCAL_ONLY | variables
    # vLLM's compilers run tools that are installed beside its interpreter.
    environment["PATH"] = f"{python.parent}{os.pathsep}{environment['PATH']}"
    if workload.device == "cpu":
        command.append("--enforce-eager")
        environment.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")  # GiB
        # Left to choose, vLLM keeps a core from the model.
        environment.setdefault(
            "VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, sorted(os.sched_getaffinity(0))))
        )
    return subprocess.Popen(command, env=environment)


@contextmanager
def serving(
    workload: Workload,
    max_length: int,
    python: Path,
    flags: Sequence[str],
    variables: dict[str, str],
) -> Iterator[tuple[int, psutil.Process]]:
    """Yield a ready server's port and process, and afterwards stop it and its workers."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    server = launch(workload, port, max_length, python, flags, variables)
    process = psutil.Process(server.pid)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            with suppress(ConnectionError):
                request(port, "/health")
                break
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("vLLM did not start; its log is above")
            time.sleep(0.5)
        yield port, process
    finally:
        if server.poll() is None:
            family = [process, *process.children(recursive=True)]
            server.terminate()
            for survivor in psutil.wait_procs(family, timeout=20)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


def measure(workload: Workload) -> Result:
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    steps = [workload.prompt_ids(tokenizer, step) for step in range(workload.steps)]
    max_length = max(len(ids) for prompts in steps for ids in prompts) + workload.max_new_tokens
    with serving(workload, max_length, Path(sys.executable), [], {}) as (port, server):
        # Reversed prompts warm up the real shapes, and leave the prefix cache of no use.
        sample(
            port, [ids[::-1] for ids in steps[0]], workload.samples, min(8, workload.max_new_tokens)
        )
        # The device belongs to the server, not to this process.
        recorder = Recorder("cpu", rest="sampling")
        for prompts in steps:
            responses = sample(port, prompts, workload.samples, workload.max_new_tokens)
            recorder.add_tokens(count_response_tokens(responses, tokenizer.eos_token_id))
            recorder.end_step()
        result = recorder.result()
        # On CUDA vLLM fills a set share of the card whatever the work, so a peak would say nothing.
        result.peak_memory_bytes = None
        if workload.device == "cpu":
            family = [server, *server.children(recursive=True)]
            result.peak_memory_bytes = sum(peak_resident_bytes(member.pid) for member in family)
    return result


if __name__ == "__main__":
    # Exiting unwinds the stack, so that the server is stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    run_worker(measure)
