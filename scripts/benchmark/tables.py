"""Print the benchmark's results as Markdown, beside the machine's best matrix-product rate."""

import time
from collections.abc import Callable
from statistics import fmean

import torch
import torch.nn.functional as F

from rlhf.kernels.cpu import linear as cpu_linear
from scripts.benchmark.workload import Result, Workload

PHASES = ("sampling", "scoring", "update")


def matmul_rate(workload: Workload) -> float:
    """Return the best FLOP/s that any library at hand reaches on one large product."""
    on_gpu = workload.device == "cuda"
    size = 8192 if on_gpu else 1536
    matrix = torch.randn(size, size, device=workload.device, dtype=getattr(torch, workload.dtype))

    def seconds(multiply: Callable[..., torch.Tensor]) -> float:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        return time.perf_counter() - started

    libraries: list[Callable[..., torch.Tensor]] = [F.linear]
    if not on_gpu and cpu_linear.is_available(matrix.dtype):
        libraries.append(cpu_linear.onednn_linear)
    fastest = min(seconds(multiply) for multiply in libraries for _ in range(15))
    return 2 * size**3 / fastest


def print_comparison(title: str, results: dict[str, Result]) -> None:
    """Print each side's speed and memory, and their ratios to those of the first side."""
    baseline = next(iter(results.values()))
    header = ["", "Tokens/s", "Ratio", *(f"{phase} (s)" for phase in PHASES)]
    header += ["Peak memory (GB)", "Ratio", "Share of the rate"]
    rows = [[label, *_cells(result, baseline)] for label, result in results.items()]
    _print(title, [header, *rows], results)


def _cells(result: Result, baseline: Result) -> list[str]:
    """Return one side's cells. A cell is empty where the side cannot be measured."""
    speed = result.tokens_per_second
    cells = [f"{speed:.1f}", f"{speed / baseline.tokens_per_second:.2f}"]
    for phase in PHASES:
        seconds = fmean(step.get(phase, 0.0) for step in result.phases)
        cells.append(f"{seconds:.1f}" if seconds else "")
    if peak := result.peak_memory_bytes:
        baseline_peak = baseline.peak_memory_bytes or peak
        cells += [f"{peak / 1e9:.2f}", f"{peak / baseline_peak:.2f}"]
    else:
        cells += ["", ""]
    is_known = result.flops and result.rate
    cells.append(f"{sum(result.flops) / sum(result.seconds) / result.rate:.0%}" if is_known else "")
    return cells


def print_scaling(title: str, results: dict[str, Result]) -> None:
    """Print the time for each token, and the memory, of runs of several sizes."""
    rows = [["", "Tokens a step", "Milliseconds a token", "Peak memory (GB)"]]
    for label, result in results.items():
        tokens = fmean(result.response_tokens)
        milliseconds = 1000 / result.tokens_per_second
        peak_gb = (result.peak_memory_bytes or 0) / 1e9
        rows.append([label, f"{tokens:.0f}", f"{milliseconds:.2f}", f"{peak_gb:.2f}"])
    _print(title, rows, results)


def _print(title: str, rows: list[list[str]], results: dict[str, Result]) -> None:
    print(f"\n{title}\n")
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(row)} |")
    print()
    for label, result in results.items():
        steps = zip(result.response_tokens, result.seconds, strict=True)
        listing = ", ".join(f"{tokens} tokens in {seconds:.1f} s" for tokens, seconds in steps)
        stolen = f"a virtual machine's host took {result.stolen_seconds:.1f} s of it"
        rate = f"; one large product ran at {result.rate / 1e9:.0f} GFLOP/s" if result.rate else ""
        print(f"{label}: {listing}; {stolen}{rate}", *result.warnings, sep="\n  ", flush=True)
