"""Which rows a run trains on, and which it evaluates on."""

import logging
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from rlhf.config.entries import data_entries
from rlhf.config.schema import DataConfig
from rlhf.data.tables import Row, Table, find_splits
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_MAX_HELD_OUT = 256


@dataclass(frozen=True)
class Source:
    """A table or a part of it, with its share of a mixture."""

    table: Table
    data: DataConfig  # how to read its rows
    weight: float = 1.0
    included: list[int] | None = None  # the indices of its rows; None means all but `excluded`
    excluded: Collection[int] = ()

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row after its index in the table."""
        if self.included is not None:
            return ((index, self.table[index]) for index in self.included)
        return ((index, row) for index, row in enumerate(self.table) if index not in self.excluded)


def load_sources(
    data: DataConfig, needs_eval: bool
) -> tuple[list[Source], dict[str, list[Source]]]:
    """Return the training sources, and those of each evaluation set by its name.

    The set named "" comes from `data.eval_path`, or else from the training data's own splits.
    """
    evaluation = _separate_eval_sets(data) if needs_eval else {}
    needs_eval_split = needs_eval and data.eval_path is None
    may_hold_out = needs_eval_split and not evaluation

    training = []
    entries = data_entries(data, "mixture") or {"": (data, 1.0)}
    for name, (entry, weight) in entries.items():
        key = f"data.mixture.{name}" if name else "data.path"
        splits = find_splits(entry, key)
        source = Source(_read_split(splits, [entry.split or "train"], entry, key), entry, weight)

        eval_splits = [split for split in EVAL_SPLITS if split in splits and split != entry.split]
        if data.eval_split:
            eval_splits = [data.eval_split]
        if needs_eval_split and eval_splits:
            table = _read_split(splits, eval_splits, entry, key)
            evaluation.setdefault("", []).append(Source(table, entry))
        elif may_hold_out:
            held_out = _hold_out(len(source.table), entry.path)
            evaluation.setdefault("", []).append(replace(source, included=held_out))
            source = replace(source, excluded=set(held_out))
        training.append(source)
    return training, evaluation


def _separate_eval_sets(data: DataConfig) -> dict[str, list[Source]]:
    """Return the evaluation sets that have a path of their own."""
    sets = {
        name: [_eval_source(entry, f"data.eval_sets.{name}")]
        for name, (entry, _) in data_entries(data, "eval_sets").items()
    }
    if data.eval_path is not None:
        subset = data.subset if data.eval_path == data.path else None
        entry = replace(data, path=data.eval_path, subset=subset, split=data.eval_split)
        sets[""] = [_eval_source(entry, "data.eval_path")]
    return sets


def _eval_source(data: DataConfig, key: str) -> Source:
    splits = find_splits(data, key)
    names = list(EVAL_SPLITS)
    if data.split:
        names = [data.split]
    elif len(splits) == 1:
        names += splits
    return Source(_read_split(splits, names, data, key), data)


def _read_split(
    splits: dict[str, Callable[[], Table]], names: list[str], data: DataConfig, key: str
) -> Table:
    """Read the first of the splits `names` that exists."""
    for name in names:
        if name in splits:
            return splits[name]()
    listing = ", ".join(splits) or "no data files"
    raise UserError(
        f"{key}={data.path} has no {names[0]} split. It has: {listing}. "
        "data.split and data.eval_split choose among them."
    )


def _hold_out(size: int, path: str) -> list[int]:
    """Return the indices of a tenth of the rows, which are the same for every seed."""
    if size < 2:
        raise UserError(
            f"{path} has {size} rows, too few to hold any out. Set data.eval_path, or eval.every=0."
        )
    count = min(max(size // 10, 1), _MAX_HELD_OUT)
    logger.info(
        "Holding %d of %d rows out for evaluation. data.eval_path names other rows.", count, size
    )
    return sorted(random.Random(0).sample(range(size), count))
