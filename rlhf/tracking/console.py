"""Format what a run prints to the terminal."""

import logging
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from rlhf.config.secrets import redact, redact_credentials

Row = Mapping[str, Any]

_SCORE_COLUMNS = {
    "train/loss": "loss {:6.4f}",
    "train/accuracy": "accuracy {:4.2f}",
    "reward/mean": "reward {:6.3f}",
}
_HEALTH_COLUMNS = {
    "teacher/kl": "teacher kl {:6.3f}",
    "kl/ref": "kl {:6.2f}",
    "policy/entropy": "entropy {:4.2f}",
    "response/length": "length {:5.1f}",
    "response/finished": "finished {:4.0%}",
    "perf/step_seconds": "{:5.1f}s",
}
_COMPARED_PROMPTS = 3


def printable(text: str) -> str:
    """Return the text without credentials, and with its control characters spelt out.

    No text from a user or a model can then move the cursor or retitle the window.
    """
    return "".join(map(_spell_out, redact_credentials(text)))


def _spell_out(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return character.encode("unicode_escape").decode()


class Handler(logging.Handler):
    """Writes log records above the progress line, with warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        stream = sys.stdout
        if record.levelno >= logging.WARNING:
            text = f"Warning: {printable(redact(record.getMessage()))}"
            stream = sys.stderr
        encoding = stream.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()


def step_lines(metrics: Row, steps: int, time_left: str, terms: Mapping[str, str]) -> str:
    """Return a step's line of training metrics, and another if it was evaluated.

    `terms` maps the name of each reward term to the metric that holds its mean.
    """
    width = len(str(steps))
    heading = f"step {metrics['step']:>{width}}/{steps}"
    columns = _columns(metrics, _SCORE_COLUMNS)
    term_means = [
        f"{term} {metrics[name]:.3f}"
        for term, name in terms.items()
        if metrics.get(name) is not None
    ]
    if term_means:
        columns.append(f"({', '.join(term_means)})")
    columns += _columns(metrics, _HEALTH_COLUMNS)

    lines = []
    if columns:
        lines.append("  ".join([heading, *columns, time_left]).rstrip())
    if evaluation := evaluation_line(metrics):
        lines.append(f"{heading}  eval: {evaluation}")
    return "\n".join(lines)


def _columns(metrics: Row, formats: Mapping[str, str]) -> list[str]:
    return [
        form.format(metrics[name])
        for name, form in formats.items()
        if metrics.get(name) is not None
    ]


def evaluation_line(metrics: Row) -> str:
    """Return the evaluation's metrics on one line, without standard errors and empty counts."""
    shown = []
    for name, value in metrics.items():
        if not name.startswith("eval/") or name.endswith("_stderr") or value is None:
            continue
        if value or not name.endswith(("unscored", "dropped")):
            shown.append(f"{name.removeprefix('eval/')} {value:.3f}")
    return "  ".join(shown)


def before_and_after(first: Iterable[Row], last: Iterable[Row]) -> str:
    """Show how two evaluations answered the same few prompts."""
    responses_before = _first_of_each_prompt(first)
    responses_after = _first_of_each_prompt(last)
    shared_prompts = [prompt for prompt in responses_before if prompt in responses_after]
    lines = []
    for prompt in shared_prompts[:_COMPARED_PROMPTS]:
        lines.append("")
        lines.append(_labelled("prompt", prompt))
        lines.append(_labelled("before", responses_before[prompt]))
        lines.append(_labelled("after", responses_after[prompt]))
    return "\n".join(lines)


def _first_of_each_prompt(samples: Iterable[Row]) -> dict[str, str]:
    responses: dict[str, str] = {}
    for sample in samples:
        transcript: Sequence[Row] = sample.get("transcript", ())
        conversation = " | ".join(str(message.get("content") or "") for message in transcript)
        responses.setdefault(sample["prompt"], conversation or sample["response"])
    return responses


def _labelled(label: str, text: str) -> str:
    return f"{label:>9}: {textwrap.shorten(text, 300, placeholder=' ...')}"


def show_messages(is_main: bool = True) -> None:
    """Print our messages on the main rank only, and quieten the libraries."""
    import datasets
    import transformers

    # Our messages say what matters of theirs, such as missing weights.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    logger = logging.getLogger("rlhf")
    logger.handlers = [Handler() if is_main else logging.NullHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
