"""Pick the responses of a step that traces.jsonl shows token by token."""

from rlhf.data.episode import Episode
from rlhf.tracking.rows import Decode, Row, trace_row
from rlhf.training.experience import Experience

_TRACES_PER_STEP = 6


def trace_rows(
    experience: Experience[Episode], step: int, decode: Decode, has_reference: bool
) -> list[Row]:
    """Return on rank 0 a few traces, spread over the step's prompts. Every rank must call this."""
    size = experience.batch.size
    stride = max(size // _TRACES_PER_STEP, 1)
    traced = experience.take(list(range(0, size, stride)[:_TRACES_PER_STEP]))
    batch = traced.batch
    rows = []
    for row, episode in enumerate(traced.samples):
        trace = trace_row(episode, batch.padded([row]), step, decode, has_reference)
        rows.append((batch.local.indices[row], trace))
    return [row for _, row in sorted(batch.world.gather_on_main(rows))]
