"""Which rows a run trains on, and which it evaluates on."""

import logging
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from rlhf.config.entries import data_entries
from rlhf.config.schema import DataConfig
from rlhf.data.schemas import wanted_columns
from rlhf.data.tables import Row, Table, find_splits
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

_EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_MOST_HELD_OUT = 256


@dataclass(frozen=True)
class Source:
    table: Table
    data: DataConfig  # how to read its rows
    weight: float = 1.0
    only: list[int] | None = None
    without: Collection[int] = ()

    def rows(self) -> Iterator[tuple[int, Row]]:
        if self.only is not None:
            return ((number, self.table[number]) for number in self.only)
        return (
            (number, row) for number, row in enumerate(self.table) if number not in self.without
        )


def load_sources(
    data: DataConfig, needs_eval: bool
) -> tuple[list[Source], dict[str, list[Source]]]:
    """The training sources, and those of each evaluation set. The set without a name is the training data's own."""
    named = data_entries(data, "eval_sets") if needs_eval else {}
    evaluation = {
        name: [_evaluation(own, f"data.eval_sets.{name}")] for name, (own, _) in named.items()
    }
    if needs_eval and data.eval_path is not None:
        subset = data.subset if data.eval_path == data.path else None
        evaluation[""] = [
            _evaluation(
                replace(data, path=data.eval_path, subset=subset, split=data.eval_split),
                "data.eval_path",
            )
        ]
    wants_own = needs_eval and data.eval_path is None

    training = []
    for name, (own, weight) in (data_entries(data, "mixture") or {"": (data, 1.0)}).items():
        key = f"data.mixture.{name}" if name else "data.path"
        splits = find_splits(own.path, own.subset, key, wanted_columns(own))
        source = Source(_chosen(splits, [own.split or "train"], own, key), own, weight)
        others = [split for split in _EVAL_SPLITS if split in splits and split != own.split]
        if wants_own and (others or data.eval_split):
            table = _chosen(splits, [data.eval_split] if data.eval_split else others, own, key)
            evaluation.setdefault("", []).append(Source(table, own))
        elif wants_own and not named:
            held_out = _hold_out(source)
            evaluation.setdefault("", []).append(replace(source, only=held_out))
            source = replace(source, without=set(held_out))
        training.append(source)
    return training, evaluation


def _evaluation(data: DataConfig, key: str) -> Source:
    splits = find_splits(data.path, data.subset, key, wanted_columns(data))
    usual = [*_EVAL_SPLITS, *(splits if len(splits) == 1 else ())]
    return Source(_chosen(splits, [data.split] if data.split else usual, data, key), data)


def _chosen(
    splits: dict[str, Callable[[], Table]], names: list[str], data: DataConfig, key: str
) -> Table:
    for name in names:
        if name in splits:
            return splits[name]()
    raise UserError(
        f"{key}={data.path} has no {names[0]} split. It has: {', '.join(splits) or 'no data files'}. "
        "data.split and data.eval_split choose among them."
    )


def _hold_out(source: Source) -> list[int]:
    """A tenth of the rows, the same for every seed."""
    size = len(source.table)
    if size < 2:
        raise UserError(
            f"{source.data.path} has {size} rows, too few to hold any out. Set data.eval_path, or eval.every=0."
        )
    count = min(max(size // 10, 1), _MOST_HELD_OUT)
    logger.info(
        "Holding %d of %d rows out for evaluation. data.eval_path names other rows.", count, size
    )
    return sorted(random.Random(0).sample(range(size), count))
