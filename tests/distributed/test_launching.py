"""Getting onto the cards and nodes, with stand-ins for the driver, the network and SLURM."""

import os
import signal
import socket
import subprocess
from types import SimpleNamespace

import pytest
import torch

from rlhf.config.loader import load_config
from rlhf.distributed import launch
from rlhf.errors import UserError
from rlhf.utils import devices
from tests.helpers import launching
from tests.helpers.running import ROOT

HEALTHY = "echo 'NVIDIA-SMI 550.54 Driver Version: 550.54 CUDA Version: 12.4'"
MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
NO_DRIVER = "echo 'NVIDIA-SMI has failed because it could not communicate'; exit 9"


def write_program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describe a machine on which torch sees no card."""

    def describe(nvidia_smi=None, build="13.0", device_file=False, visible=None):
        if nvidia_smi:
            write_program(tmp_path, "nvidia-smi", nvidia_smi)
        if device_file:
            (tmp_path / "nvidia0").touch()
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    return describe


@pytest.mark.parametrize(
    ("state", "fix"),
    [
        ({"nvidia_smi": HEALTHY}, "supports CUDA 12.4 at most. Update the driver"),
        ({"nvidia_smi": HEALTHY, "build": None}, "is no CUDA build"),
        ({"device_file": True, "build": None}, "is no CUDA build"),
        ({"nvidia_smi": MISMATCH}, "Reboot"),
        ({"nvidia_smi": NO_DRIVER, "device_file": True}, "install the driver again"),
        ({"nvidia_smi": HEALTHY, "build": "12.8", "visible": "7"}, "CUDA_VISIBLE_DEVICES=7"),
    ],
)
def test_a_card_that_cannot_be_used_is_an_error_that_names_the_fix(machine, state, fix):
    machine(**state)
    with pytest.raises(UserError, match=fix) as refusal:
        load_config(["+recipe=gsm8k_ppo"])
    assert "hardware=cpu" in str(refusal.value)
    assert load_config(["+recipe=gsm8k_ppo", "hardware=cpu"]).hardware == "cpu"


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"nvidia_smi": NO_DRIVER},
        {"nvidia_smi": "echo 'No devices were found'; exit 6", "device_file": True},
        {"nvidia_smi": HEALTHY, "visible": ""},
    ],
)
def test_without_a_card_auto_is_the_cpu_even_on_a_mac(machine, monkeypatch, state):
    machine(**state)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert load_config(["+recipe=gsm8k_ppo"]).hardware == "cpu"


def test_a_card_that_torch_has_no_code_for_is_named(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(UserError, match=r"build of torch for compute capability 7\.0"):
        devices.check_card_computes(torch.device("cuda", 0))


def test_more_processes_than_cards_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="--nproc-per-node 2"):
        devices.require_card()


def gloo_interface(monkeypatch, hosts, interfaces, local_size=8):
    """Return the choice on the node `here`. No name is really looked up."""
    variables = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": str(local_size), "MASTER_ADDR": "head"}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [(0,) * 4 + ([hosts[host]],)])
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
        for name, address in (interfaces | {"lo": "127.0.0.1", "docker0": "172.17.0.1"}).items()
    }
    states = dict.fromkeys(addresses, SimpleNamespace(isup=True))
    monkeypatch.setattr(launch.psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(launch.psutil, "net_if_stats", lambda: states)
    launch.choose_gloo_interface()
    return variables.get("GLOO_SOCKET_IFNAME")


def test_a_host_name_on_loopback_gets_the_interface_that_leads_to_the_other_nodes(monkeypatch):
    one = {"eth0": "192.0.2.5"}
    two = one | {"ib0": "198.51.100.5"}
    worker = {"here": "127.0.1.1", "head": "198.51.100.1"}
    head = {"here": "127.0.1.1", "head": "127.0.1.1"}
    assert gloo_interface(monkeypatch, worker, two) == "ib0"
    assert gloo_interface(monkeypatch, head, one) == "eth0"
    assert gloo_interface(monkeypatch, worker | {"here": "192.0.2.5"}, two) is None
    assert gloo_interface(monkeypatch, head, two, local_size=16) is None
    with pytest.raises(UserError, match=r"Set GLOO_SOCKET_IFNAME .* eth0, ib0"):
        gloo_interface(monkeypatch, head, two)


@pytest.mark.slow
def test_ranks_can_join_again_in_the_same_processes():
    output = launching.run([*launching.torchrun(2), "-m", "tests.distributed.second_run"])
    assert output.count("joined three times") == 2


def run_slurm_job(folder, training, arguments=(), time_runs_out=False):
    """Return the job's exit status and what it asked of SLURM, with `training` in place of srun."""
    write_program(folder, "srun", f'echo "srun $*" >> calls; echo $$ > pid\n{training}')
    write_program(folder, "scancel", 'kill -TERM "$(cat pid)"')
    write_program(folder, "scontrol", 'echo "scontrol $*" >> calls; echo node1; echo node2')
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NNODES": "2"}
    variables |= {"SLURM_GPUS_ON_NODE": "8", "PATH": f"{folder}:{os.environ['PATH']}"}
    variables["SLURM_CPUS_PER_TASK"] = "64"
    command = ["bash", ROOT / "scripts/train.slurm", *arguments]
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE) as job:
        if time_runs_out:
            launching.wait_for((folder / "ready").exists, job)
            job.send_signal(signal.SIGUSR1)
        return job.wait(30), (folder / "calls").read_text().splitlines()


@pytest.mark.slow
def test_a_slurm_job_saves_and_then_requeues_itself_when_its_time_is_up(tmp_path):
    training = (
        "trap 'sleep 0.2; echo saved >> calls; exit 143' TERM\n"
        "sleep 0.1; touch ready; for _ in $(seq 300); do sleep 0.05; done"
    )
    _, calls = run_slurm_job(tmp_path, training, time_runs_out=True)
    assert "run.dir=runs/slurm-7" in calls[1]
    assert calls[2:] == ["saved", "scontrol requeue 7"]


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 2])
def test_a_slurm_job_that_ends_or_fails_is_not_requeued(tmp_path, status):
    job_status, calls = run_slurm_job(tmp_path, f"exit {status}", ["run.dir=earlier"])
    assert job_status == status
    assert calls[-1].startswith("srun --cpus-per-task 64 ")
    assert calls[-1].endswith("-m rlhf.train run.dir=earlier")
