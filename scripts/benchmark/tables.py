"""The benchmark's results as Markdown, and the machine's limit to set them against."""

import time
from collections.abc import Callable
from statistics import fmean

import torch
import torch.nn.functional as F

from rlhf.kernels.cpu import linear as cpu_linear
from scripts.benchmark.workload import Result, Workload

PHASES = ("sampling", "scoring", "update")


def matmul_rate(workload: Workload) -> float:
    """The best FLOP/s that any library at hand reaches on one large product."""
    on_gpu = workload.device == "cuda"
    size = 8192 if on_gpu else 1536
    matrix = torch.randn(size, size, device=workload.device, dtype=getattr(torch, workload.dtype))

    def seconds(multiply: Callable[..., torch.Tensor]) -> float:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        return time.perf_counter() - started

    libraries = [
        F.linear,
        *([cpu_linear.multiply] if not on_gpu and cpu_linear.is_available() else []),
    ]
    return 2 * size**3 / min(seconds(multiply) for multiply in libraries for _ in range(15))


def print_comparison(title: str, results: dict[str, Result], rate: float) -> None:
    first = next(iter(results.values()))
    rows = [
        [
            "",
            "Tokens/s",
            "Ratio",
            *(f"{p} (s)" for p in PHASES),
            "Peak memory (GB)",
            "Ratio",
            "Share of the rate",
        ]
    ]
    for label, result in results.items():
        speed, peak = result.tokens_per_second, result.peak_memory_bytes
        phases = [fmean(step.get(phase, 0.0) for step in result.phases) for phase in PHASES]
        rows.append(
            [label, f"{speed:.1f}", f"{speed / first.tokens_per_second:.2f}"]
            + [f"{seconds:.1f}" if seconds else "" for seconds in phases]
            + (
                [f"{peak / 1e9:.2f}", f"{peak / (first.peak_memory_bytes or peak):.2f}"]
                if peak
                else ["", ""]
            )
            + [f"{sum(result.flops) / sum(result.seconds) / rate:.0%}" if result.flops else ""]
        )
    _print(title, rows, results, rate)


def print_scaling(title: str, results: dict[str, Result], rate: float) -> None:
    rows = [["", "Tokens a step", "Milliseconds a token", "Peak memory (GB)"]]
    for label, result in results.items():
        tokens, peak = fmean(result.response_tokens), result.peak_memory_bytes or 0
        rows.append(
            [label, f"{tokens:.0f}", f"{1000 / result.tokens_per_second:.2f}", f"{peak / 1e9:.2f}"]
        )
    _print(title, rows, results, rate)


def _print(title: str, rows: list[list[str]], results: dict[str, Result], rate: float) -> None:
    print(f"\n{title}, at a matrix-product rate of {rate / 1e9:.0f} GFLOP/s\n")
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(row)} |")
    print()
    for label, result in results.items():
        steps = zip(result.response_tokens, result.seconds, strict=True)
        listing = ", ".join(f"{tokens} tokens in {seconds:.1f} s" for tokens, seconds in steps)
        print(
            f"{label}: {listing}; a virtual machine's host took {result.stolen_seconds:.1f} s of it",
            flush=True,
        )
