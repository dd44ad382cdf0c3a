"""Which rows a run trains on, and which it evaluates on."""

import hashlib
import itertools
import json
import logging
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rlhf.config.entries import data_entries
from rlhf.config.schema import DataConfig
from rlhf.data.columns import plain_name
from rlhf.data.image_files import is_image
from rlhf.data.schemas import PLACEHOLDER, Fields
from rlhf.data.tables import Row, Table, find_splits
from rlhf.errors import UserError
from rlhf.utils.plugins import NO_OBJECTS, Objects

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval")
logger = logging.getLogger(__name__)

EVAL_SPLITS = (*VALIDATION_SPLITS, "test")
STREAM = "python:stream"
# A longer run reads more of a stream, so only its first rows are the same in every run.
STREAM_FINGERPRINT_ROWS = 1000
_MAX_HELD_OUT = 256
# The model is shown these beside the prompt.
_CONTEXT_COLUMNS = ("system", "history", "tools", "functions")


@dataclass(frozen=True)
class Source:
    """A table or a part of it, with its share of a mixture.

    Attributes:
        table: All the rows.
        data: Says how to read them.
        weight: Its share of a mixture.
        included: The indices of the rows that were held out of training for it. None means all
            but `excluded`.
        excluded: The indices of the rows that it lacks.
        trained: The indices of the rows that evaluation drops, since their prompts are trained on.
        split: The name of the table in `data.path`, if that has others.
        is_interactive: Whether users' code sets the task, which any column may then decide.
        by_row: Whether each row counts as a prompt of its own.
    """

    table: Table
    data: DataConfig
    weight: float = 1.0
    included: list[int] | None = None
    excluded: Collection[int] = ()
    trained: Collection[int] = ()
    split: str | None = None
    is_interactive: bool = False
    by_row: bool = False

    @property
    def label(self) -> str:
        """What messages call these rows."""
        name = f"the {self.split} split of {self.data.path}" if self.split else self.data.path
        if self.included is None:
            return name
        return f"the held-out part of {name} ({len(self.included)} of {len(self.table)} rows)"

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row after its index in the table."""
        if self.included is not None:
            rows = ((index, self.table[index]) for index in self.included)
        else:
            rows = (pair for pair in enumerate(self.table) if pair[0] not in self.excluded)
        return (pair for pair in rows if pair[0] not in self.trained)

    def prompt_keys(self) -> dict[int, bytes]:
        """Return for each row's index a digest, which the rows of one prompt share."""
        keys = {index: self.prompt_key(row) for index, row in self.rows()}
        # If all the rows are equal, an environment draws a task for each.
        if self.by_row or (self.is_interactive and len(set(keys.values())) == 1):
            return {index: f"{index} {self.label}".encode() for index in keys}
        return keys

    def prompt_key(self, row: Row) -> bytes:
        """Return a digest of a row's prompt, which no stage, tokenizer or template changes."""
        fields = Fields(row, self.data)
        if self.is_interactive or (fields.has_text_pair and self._has_unrelated_texts):
            prompt: Any = fields.values
        else:
            prompt = _prompt_of(fields, self.data)
        text = json.dumps(prompt, default=_spell)
        return hashlib.blake2b(text.encode(), digest_size=8).digest()

    @cached_property
    def _has_unrelated_texts(self) -> bool:
        """Whether some pair's texts begin differently. A start that others share is then chance."""
        columns = (self.data.chosen_column, self.data.rejected_column)
        rows = (Fields(row, self.data) for row in self.table)
        starts = ({row.values[name][:1] for name in columns} for row in rows if row.has_text_pair)
        return any(len(both) == 2 for both in starts)


EvalSources = dict[str, list[Source]]


def load_sources(
    data: DataConfig,
    needs_eval: bool,
    for_training: bool = True,
    is_interactive: bool = False,
    objects: Objects = NO_OBJECTS,
) -> tuple[list[Source], EvalSources]:
    """Return the training sources, and those of each evaluation set by its name.

    The set named "" comes from `data.eval_path`, or else from the training data's own splits.
    Training chooses its best step by it, and so takes no test split that the user has not named.
    """
    spares_test = for_training and data.hold_out != "rows"
    evaluation = _separate_eval_sets(data, spares_test, objects) if needs_eval else {}
    needs_eval_split = needs_eval and data.eval_path is None
    # Named sets choose the best step unless rows are held out, which a test split must not do.
    has_named_sets = bool(evaluation) and not (
        spares_test
        and any(one.split == "test" and not one.data.split for [one] in evaluation.values())
    )

    if not for_training and data.eval_path == data.path:
        return [], _of_kind(evaluation, is_interactive)  # It need have no training split.

    training = []
    lacking_eval = []
    entries = data_entries(data, "mixture") or {"": (data, 1.0)}
    for name, (entry, weight) in entries.items():
        key = f"data.mixture.{name}" if name else "data.path"
        splits = _find_splits(entry, key, objects)
        source = _read_split(splits, [entry.split or "train"], entry, key)
        training.append(replace(source, weight=weight, is_interactive=is_interactive))
        if not needs_eval_split:
            continue
        present = [split for split in EVAL_SPLITS if split in splits and split != entry.split]
        if data.eval_split or (present and not (spares_test and present == ["test"])):
            names = [data.eval_split] if data.eval_split else present
            evaluation.setdefault("", []).append(_read_split(splits, names, entry, key))
        elif present or not has_named_sets:
            lacking_eval.append(len(training) - 1)

    if lacking_eval:
        training, held_out = _hold_out(training, lacking_eval, by_prompt=data.hold_out != "rows")
        evaluation.setdefault("", []).extend(held_out)
    return training, _of_kind(evaluation, is_interactive)


def _of_kind(evaluation: EvalSources, is_interactive: bool) -> EvalSources:
    return {
        name: [replace(source, is_interactive=is_interactive) for source in sources]
        for name, sources in evaluation.items()
    }


def without_trained_prompts(
    evaluation: EvalSources, training: list[Source], data: DataConfig
) -> EvalSources:
    """Return the evaluation sets without the prompts of `training`, unless `data` keeps them."""
    keeps_trained_prompts = data.hold_out == "rows"
    as_read = {
        name: [replace(source, by_row=keeps_trained_prompts) for source in sources]
        for name, sources in evaluation.items()
    }
    if not evaluation or not training:
        return as_read
    marked = mark_trained_prompts(evaluation, training)
    for source in (source for sources in marked.values() for source in sources if source.trained):
        if keeps_trained_prompts:
            verdict = "With data.hold_out=rows they are scored all the same."
        elif next(source.rows(), None) is not None:
            verdict = "They are left out of the scores, and counted in eval/dropped."
        else:
            raise UserError(
                f"Every prompt of {source.label} is in the training data, so none is held out. "
                "Name other rows in data.eval_path, or set data.hold_out=rows to score these."
            )
        logger.warning(
            "%d rows of %s have a prompt that is in the training data. %s",
            len(source.trained),
            source.label,
            verdict,
        )
    return as_read if keeps_trained_prompts else marked


def mark_trained_prompts(evaluation: EvalSources, training: list[Source]) -> EvalSources:
    """Return the evaluation sets, with each row marked whose prompt occurs in `training`."""
    keys = {name: [source.prompt_keys() for source in part] for name, part in evaluation.items()}
    evaluated = {key for part in keys.values() for by_row in part for key in by_row.values()}
    trained_keys = (source.prompt_key(row) for source in training for _, row in source.rows())
    shared = evaluated.intersection(trained_keys)
    return {
        name: [
            replace(source, trained={index for index, key in by_row.items() if key in shared})
            for source, by_row in zip(sources, keys[name], strict=True)
        ]
        for name, sources in evaluation.items()
    }


def _hold_out(
    training: list[Source], chosen: list[int], by_prompt: bool
) -> tuple[list[Source], list[Source]]:
    """Take a tenth of the prompts out of the `chosen` sources, the same ones for every seed.

    Returns:
        All the training sources without those prompts, and the rows taken from the chosen ones.
    """
    keys = [replace(source, by_row=not by_prompt).prompt_keys() for source in training]
    held = set()
    for number in chosen:
        path = training[number].data.path
        num_rows = STREAM_FINGERPRINT_ROWS if path == STREAM and by_prompt else None
        prompts = list(dict.fromkeys(itertools.islice(keys[number].values(), num_rows)))
        if len(prompts) < 2:
            advice = "data.hold_out=rows, " if len(keys[number]) > 1 else ""
            raise UserError(
                f"{path} has {len(keys[number])} rows and fewer than two prompts, too few to hold "
                f"any out. Set data.eval_path, {advice}or eval.every=0."
            )
        count = min(max(len(prompts) // 10, 1), _MAX_HELD_OUT)
        held.update(random.Random(0).sample(prompts, count))
    rows = [[index for index, key in by_row.items() if key in held] for by_row in keys]
    return (
        [replace(source, excluded=set(part)) for source, part in zip(training, rows, strict=True)],
        [replace(training[number], included=rows[number]) for number in chosen],
    )


def _prompt_of(row: Fields, data: DataConfig) -> Any:
    """Return all of a row that the model is shown before it answers."""
    try:
        prompt = row.prompt()
    except UserError:
        # A plain text and a labelled choice have no prompt. Encoding reports a row that is faulty.
        return [value for name, value in row.values.items() if plain_name(name) != "label"]
    if isinstance(prompt, str):
        if row.prompt_column is None:
            # What two whole exchanges have in common may run on into their last replies.
            prompt = prompt.rpartition("\n\nAssistant:")[0] or prompt
        prompt = [{"role": "user", "content": prompt}]
    turns = [[turn["role"], turn["content"].strip(), turn.get("tool_calls")] for turn in prompt]
    images = [turn["images"] for turn in prompt if turn.get("images")]
    if data.image_column is not None:
        columns = ("image", "images") if data.image_column == "image" else (data.image_column,)
        values = (row.side_column(plain_name(column)) for column in columns)
        images += [value for value in values if value is not None]
    # One relative path names different pictures in different folders.
    pictures = [images, str(row.origin.folder.resolve())] if images else None
    filled_in = set(map(plain_name, PLACEHOLDER.findall(data.template or "")))
    filled_in -= {"prompt", plain_name(data.prompt_column)}
    context = {
        plain_name(name): value
        for name, value in row.values.items()
        if plain_name(name) in (*filled_in, *_CONTEXT_COLUMNS) and value is not None
    }
    return [turns, pictures, sorted(context.items(), key=lambda pair: pair[0])]


def _spell(value: Any) -> str:
    """Spell what JSON cannot, and an image or an array by its content."""
    if is_image(value) or hasattr(value, "tobytes"):
        value = value.tobytes()
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _separate_eval_sets(data: DataConfig, spares_test: bool, objects: Objects) -> EvalSources:
    """Return the evaluation sets that have a path of their own."""
    sets = {
        name: [_eval_source(entry, f"data.eval_sets.{name}", False, objects)]
        for name, (entry, _) in data_entries(data, "eval_sets").items()
    }
    if data.eval_path is not None:
        subset = data.subset if data.eval_path == data.path else None
        entry = replace(data, path=data.eval_path, subset=subset, split=data.eval_split)
        sets[""] = [_eval_source(entry, "data.eval_path", spares_test, objects)]
    return sets


def _eval_source(data: DataConfig, key: str, spares_test: bool, objects: Objects) -> Source:
    splits = _find_splits(data, key, objects)
    names = list(EVAL_SPLITS)
    if data.split:
        names = [data.split]
    elif len(splits) == 1:
        names += splits
    source = _read_split(splits, names, data, key)
    if spares_test and source.split == "test" and not data.split:
        raise UserError(
            f"{key}={data.path} has no validation split, and a step that is chosen on its test "
            "split would flatter the score there. Leave it out to hold prompts out of training, "
            "or set data.eval_split=test."
        )
    return source


def _find_splits(data: DataConfig, key: str, objects: Objects) -> dict[str, Callable[[], Table]]:
    splits = find_splits(data, key, objects)
    if data.path.startswith("builtin:") and "test" in splits:
        # A generated task is no benchmark: it sets these rows aside for a run to watch.
        return {"validation": splits["test"], **splits}
    return splits


def _read_split(
    splits: dict[str, Callable[[], Table]], names: list[str], data: DataConfig, key: str
) -> Source:
    """Read the first of the splits `names` that exists."""
    for name in names:
        if name in splits:
            return Source(splits[name](), data, split=name if len(splits) > 1 else None)
    listing = ", ".join(splits) or "no data files"
    raise UserError(
        f"{key}={data.path} has no {names[0]} split. It has: {listing}. "
        "data.split and data.eval_split choose among them."
    )
