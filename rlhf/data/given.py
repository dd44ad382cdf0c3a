"""Bring DataFrames and streams into the forms that the data's readers take."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import pyarrow

from rlhf.config.schema import Config
from rlhf.data.splits import EVAL_SPLITS, STREAM_FINGERPRINT_ROWS, VALIDATION_SPLITS
from rlhf.errors import UserError, first_line

logger = logging.getLogger(__name__)

GIVEN_ROWS = "python:dataset"
_STREAMED_EVAL_ROWS = 256


def as_splits(dataset: Any) -> dict[str, Any]:
    """Return the data set's splits by name. One without splits is the split `train`."""
    return dict(dataset) if isinstance(dataset, Mapping) else {"train": dataset}


def is_stream(rows: Any) -> bool:
    """Whether the rows can be read only in order, and may never end."""
    return isinstance(rows, datasets.IterableDataset | Iterator)


def whole_splits(dataset: Any) -> dict[str, Any]:
    """Return each split as a list or a `datasets.Dataset`. None of them may be a stream."""
    splits = as_splits(dataset)
    if any(map(is_stream, splits.values())):
        raise UserError("A stream may never end. Pass the rows that you need of it, as a list.")
    return {name: _without_frames(rows) for name, rows in splits.items()}


def read_splits(dataset: Any, config: Config) -> dict[str, Any]:
    """Return each split as a list or a `datasets.Dataset`, with what is needed of a stream."""
    splits = as_splits(dataset)
    train_name = config.data.split or "train"
    usual_names = EVAL_SPLITS if config.data.hold_out == "rows" else VALIDATION_SPLITS
    eval_names = [config.data.eval_split] if config.data.eval_split else usual_names
    eval_name = next((name for name in eval_names if name in splits and name != train_name), None)
    num_eval_rows = config.eval.limit or _STREAMED_EVAL_ROWS

    tables = {name: _without_frames(rows) for name, rows in splits.items() if not is_stream(rows)}
    if eval_name is not None and is_stream(splits[eval_name]):
        logger.info("Evaluation takes the first %d rows of its stream.", num_eval_rows)
        tables[eval_name] = _take(splits[eval_name], iter(splits[eval_name]), num_eval_rows)
    stream: Any = splits.get(train_name)
    if is_stream(stream):
        # An iterator that starts over at each `iter`, as reasoning-gym's do, is begun only once.
        rows = (row for row in stream)
        has_eval_data = eval_name or config.data.eval_path or config.data.eval_sets
        if config.eval.every and not has_eval_data:
            # A share of the rows that are read would change with the length of the run.
            logger.info("Holding the stream's first %d rows out for evaluation.", num_eval_rows)
            tables["validation"] = _take(stream, rows, num_eval_rows)
        tables[train_name] = _take(stream, rows, _rows_needed(config))
        if not len(tables[train_name]) and "validation" in tables:
            raise UserError("The stream ends within its evaluation rows. Lower eval.limit.")
    return tables


def _rows_needed(config: Config) -> int | None:
    """Return the most rows that the run can draw, or None if it makes whole passes over them."""
    if config.epochs is not None:
        return None
    rows_per_step = config.supervised.batch_size
    if config.stage == "rl":
        rows_per_step = config.rollout.prompts * max(config.algorithm.resample_rounds, 1)
    return max(config.run.steps * rows_per_step, STREAM_FINGERPRINT_ROWS)


def _take(stream: Any, rows: Iterator[Any], count: int | None) -> Any:
    taken = list(itertools.islice(rows, count))
    if isinstance(stream, datasets.IterableDataset) and stream.features is not None and taken:
        # Arrow has padded these rows' objects with nulls, which the reader of a Dataset knows.
        return datasets.Dataset.from_list(taken, features=stream.features)
    return taken


def _without_frames(rows: Any) -> Any:
    """Turn a DataFrame of pandas or Polars into a `datasets.Dataset`, and leave anything else."""
    library = type(rows).__module__.partition(".")[0]
    try:
        if library == "pandas":
            return datasets.Dataset.from_pandas(rows, preserve_index=False)
        if library == "polars":
            return datasets.Dataset.from_polars(rows)
    except (pyarrow.ArrowException, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"Cannot read the {type(rows).__name__}: {first_line(error)}. It must be a DataFrame "
            "in which each column holds values of one type."
        ) from error
    return rows
