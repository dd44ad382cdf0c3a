"""Lines for the terminal."""

import logging
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm import tqdm

_COLUMNS = (
    ("train/loss", "loss {:6.4f}"),
    ("train/accuracy", "accuracy {:4.2f}"),
    ("reward/mean", "reward {:6.3f}"),
    ("kl/ref", "kl {:6.2f}"),
    ("policy/entropy", "entropy {:4.2f}"),
    ("response/length", "length {:5.1f}"),
    ("response/finished", "finished {:4.0%}"),
    ("perf/step_seconds", "{:5.1f}s"),
)


def printable(text: str) -> str:
    """Control characters are spelt out, so that no text can move the cursor or retitle the window."""
    return "".join(
        c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text
    )


class Handler(logging.Handler):
    """Writes above the progress line."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        text = printable(("Warning: " if is_warning else "") + record.getMessage())
        tqdm.write(
            text.encode(stream.encoding or "utf-8", "backslashreplace").decode(
                stream.encoding or "utf-8"
            ),
            stream,
        )
        stream.flush()


def step_lines(metrics: Mapping[str, Any], steps: int, time_left: str) -> str:
    heading = f"step {metrics['step']:>{len(str(steps))}}/{steps}"
    columns = [
        form.format(metrics[name]) for name, form in _COLUMNS if metrics.get(name) is not None
    ]
    lines = ["  ".join([heading, *columns, time_left]).rstrip()] if columns else []
    if evaluation := evaluation_line(metrics):
        lines.append(f"{heading}  eval: {evaluation}")
    return "\n".join(lines)


def evaluation_line(metrics: Mapping[str, Any]) -> str:
    shown = (
        k
        for k, v in metrics.items()
        if k.startswith("eval/") and not k.endswith("_stderr") and v is not None
    )
    return "  ".join(f"{name.removeprefix('eval/')} {metrics[name]:.3f}" for name in shown)


def before_and_after(samples: Iterable[Mapping[str, Any]], count: int = 3) -> str:
    """The first and the last evaluation's responses to the same prompts."""
    first: dict[int, Mapping[str, Any]] = {}
    last: dict[int, Mapping[str, Any]] = {}
    for sample in samples:
        if sample["split"] == "eval" and sample["group"] < count:
            first.setdefault(sample["group"], sample)
            last[sample["group"]] = sample

    def line(label: str, text: str) -> str:
        return f"{label:>9}: {textwrap.shorten(text, 300, placeholder=' ...')}"

    def said(sample: Mapping[str, Any]) -> str:
        return (
            " | ".join(message["content"] for message in sample.get("transcript", ()))
            or sample["response"]
        )

    return "\n".join(
        "\n".join(
            ["", line("prompt", a["prompt"]), line("before", said(a)), line("after", said(b))]
        )
        for a, b in zip(first.values(), last.values(), strict=True)
        if a["step"] != b["step"]
    )
