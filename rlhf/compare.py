"""Say whether one model is better than another, and where the difference comes from.

  rlhf compare RUN                 its last step against step 0
  rlhf compare A B [C ...]         the last against the first, and a ranking of three or more
  rlhf compare A B [key=value ...] evaluate both anew, as with data.eval_path=new.jsonl

Each path is a run, a sweep's folder, a checkpoint, an export or a model's folder. Runs that differ
only in their seed count as one. What the runs have stored is used if it matches; otherwise the
models are evaluated on the task of the first run, or on that of +recipe=NAME.
"""

import argparse
import io
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rlhf import evaluate
from rlhf.checkpoint.formats import is_checkpoint
from rlhf.cli import as_exit_status
from rlhf.comparison import telling
from rlhf.comparison.evaluations import Pairing, prepared, stored_rows, without_prompts
from rlhf.comparison.sides import Model, Side, find_sides, start_of
from rlhf.comparison.verdict import NotComparable, check_comparable, compare, rank
from rlhf.comparison.yardsticks import TASK, has_reward, judges
from rlhf.config.overrides import Override, parse_override
from rlhf.errors import RunError, UserError
from rlhf.tracking.console import printable

# A model is evaluated as it was loaded and prompted in training, whoever sets the task.
_OWN_KEYS = ("model.", "data.template", "data.system_prompt", "data.chat")
# These belong to the machine and the folder that a run was trained in.
_PLACE_KEYS = ("hardware", "model.precision", "parallel.", "run.dir", "run.resume", "vllm.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        "rlhf compare", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("items", nargs="+", metavar="PATH", help="then any keys to evaluate with")
    parser.add_argument("--best", action="store_true", help="each run's best step, not its last")
    parser.add_argument("--measure", metavar="NAME", help="what the verdict is about")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    return as_exit_status(lambda: _run(options))


def _run(options: argparse.Namespace) -> None:
    # The folder of a sweep's job has an equals sign too.
    keys = [item for item in options.items if _is_key(item)]
    paths = [Path(item) for item in options.items if item not in keys]
    if not paths:
        raise UserError("Name a run, or the models to compare.")
    overrides = list(map(parse_override, keys))
    sides = find_sides(paths, options.best)
    if len(sides) == 1:
        sides.insert(0, start_of(sides[0]))

    # A pairwise judge reads the responses that are there, so naming one evaluates nothing.
    pairwise = _pairwise_judges(sides[-1].models[0].config | {o.key: o.value for o in overrides})
    prefixes = tuple(f"eval.rewards.{name}." for name in pairwise)
    is_judge_named = any(each.key.startswith(prefixes) for each in overrides)
    overrides = [each for each in overrides if not each.key.startswith(prefixes)]
    measure = options.measure and options.measure.removeprefix("eval/")
    with redirect_stdout(sys.stderr):
        sides = _with_evaluations(sides, overrides, None if measure in pairwise else measure)
        first, last = sides[0], sides[-1]
        is_logged = first.is_start and all(name in last.models[0].yardsticks for name in pairwise)
        if pairwise and (is_judge_named or not is_logged):
            first, last = _with_win_rates(first, last, pairwise)

    comparison = compare(first, last, measure)
    ranking = rank(sides, None if measure in pairwise else measure) if len(sides) > 2 else None
    if options.json:
        result = telling.comparison_json(comparison)
        result["ranking"] = ranking and telling.ranking_json(ranking)
        print(json.dumps(result))
        return
    text = telling.comparison_text(comparison)
    if ranking is not None:
        text += f"\n\n{telling.ranking_text(ranking)}"
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def _is_key(item: str) -> bool:
    key, equals, _ = item.partition("=")
    return bool(equals) and "/" not in key and not os.path.exists(item)


def _pairwise_judges(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: keys for name, keys in judges(config).items() if keys.get("pairwise")}


def _with_evaluations(
    sides: list[Side], overrides: list[Override], measure: str | None
) -> list[Side]:
    """Return the sides with evaluations that match, evaluating as few models as that takes."""
    models = [model for side in sides for model in side.models]
    if not overrides and (obstacle := _obstacle(models, measure)) is None:
        return sides
    task = None
    if not any(each.key == "recipe" for each in overrides):
        whole = [model for model in models if model.knows_its_task]
        if not whole:
            raise UserError(
                "An export or a model's folder records no data and no reward to compare by. Name "
                "them with +recipe=NAME, or with a run's own, as in +recipe=RUN/config.yaml."
            )
        # Responses say more than a loss does, so a run that can score them sets the task.
        has_measure = [model for model in whole if measure in judges(model.config)]
        task = (has_measure or [model for model in whole if has_reward(model.config)] or whole)[0]
        # Of another data.path, a model that was not trained on it would hold out only a tenth.
        overrides = [
            replace(each, key="data.eval_path") if each.key == "data.path" else each
            for each in overrides
        ]

    stale = list(range(len(models)))
    if not overrides and task is not None:
        print(printable(f"{obstacle} Evaluating on the task of {task.run or task.name}."))
        stale = [index for index in stale if _obstacle([task, models[index]], measure)]
    for index in stale:
        _check_can_evaluate(models[index], overrides)
    for index in stale:
        models[index] = _evaluated(models[index], task, overrides)
    # The reward's code may have changed since the others were evaluated.
    fresh = models[stale[0]] if stale else None
    for index, model in enumerate(models):
        is_known = bool(model.rows) and "prompt_key" in model.rows[0]
        if index not in stale and (not fresh or not is_known or _obstacle([fresh, model], measure)):
            _check_can_evaluate(model, overrides)
            models[index] = _evaluated(model, task, overrides)
    remaining = iter(models)
    return [replace(side, models=[next(remaining) for _ in side.models]) for side in sides]


def _obstacle(models: list[Model], measure: str | None) -> str | None:
    """Say why the models' evaluations do not serve, if they don't."""
    try:
        shared = check_comparable(models)
    except NotComparable as error:
        return str(error)
    is_judge = any(measure in judges(model.config) for model in models)
    if measure is not None and (measure if is_judge else TASK) not in shared:
        return f"The stored evaluations do not share eval/{measure}."
    return None


def _check_can_evaluate(model: Model, overrides: list[Override]) -> None:
    if model.weights is None:
        raise UserError(
            f"{model.name} needs a new evaluation, and its weights of step {model.step} were not "
            "kept. Name a checkpoint or a finished run."
        )
    names_prompts = any(each.key in ("data.eval_path", "data.eval_split") for each in overrides)
    if model.is_chosen and model.run is None and not names_prompts:
        raise UserError(
            f"{model.name} was chosen as its run's best step, and the prompts that chose it "
            "would flatter it. Name others in data.eval_path, or compare its run with --best."
        )


def _evaluated(model: Model, task: Model | None, overrides: list[Override]) -> Model:
    """Evaluate a model on the task of another, or on the recipe that the overrides name."""
    print(printable(f"Scoring {model.name}"), flush=True)
    own = {
        key: value
        for key, value in model.config.items()
        if key.startswith(_OWN_KEYS) and not key.startswith(_PLACE_KEYS)
    }
    weights_key = "run.resume" if is_checkpoint(Path(str(model.weights))) else "model.name"
    settings = {"run.dir": None, weights_key: model.weights}
    with tempfile.TemporaryDirectory() as scratch:
        if task is None:
            recipe, settings = {}, own | settings
        else:
            pairwise = [f"eval.rewards.{name}." for name in _pairwise_judges(task.config)]
            left_out = (*_PLACE_KEYS, *pairwise, "model.", *(_OWN_KEYS if own else ()))
            recipe = {k: v for k, v in task.config.items() if not k.startswith(left_out)} | own
            if model.run is None or model.step == 0:  # It must hold out the rows that the run did.
                recipe.setdefault("data.hold_out", "rows")
            Path(scratch, "task.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
            settings["+recipe"] = f"{scratch}/task.yaml"
        typed = {each.key: each.value for each in overrides}
        arguments = [Override(key, value) for key, value in settings.items() if key not in typed]
        output = Path(scratch, "rows.jsonl")
        with redirect_stdout(io.StringIO()):  # Its figures are in the comparison; warnings show.
            status = evaluate.main([*map(str, [*arguments, *overrides]), f"--output={output}"])
        if status:
            error = UserError if status == UserError.exit_status else RunError
            raise error(f"{model.name} could not be evaluated, so there is no verdict.")
        rows = prepared(list(map(json.loads, output.read_bytes().splitlines())), recipe | typed)

    if model.is_chosen and model.run is not None:
        rows = without_prompts(rows, stored_rows(model.run, model.step or 0, model.config))
        if not rows:
            raise UserError(
                f"Step {model.step} of {model.name} was chosen as the best on these very prompts, "
                "so they would flatter it. Name others in data.eval_path, or raise eval.limit."
            )
    return replace(model, rows=rows, is_chosen=False)


def _with_win_rates(
    before: Side, after: Side, pairwise: dict[str, dict[str, Any]]
) -> tuple[Side, Side]:
    """Have each judge compare the two sides' responses, in place of any logged win rates."""
    from rlhf.rewards.pairwise import win_rates

    for name, keys in pairwise.items():
        print(printable(f"Asking the judge of eval.rewards.{name}, in both orders."))
        judged = []
        for number, model in enumerate(after.models):
            opponent = before.models[number % len(before.models)]
            pairs = [
                (row, theirs[sample % len(theirs)])
                for theirs, own in Pairing([opponent.rows], [model.rows]).pooled
                for sample, row in enumerate(own)
                if "response" in row
            ]
            scores = win_rates(name, keys, model.config, pairs)
            judged.append(_with_scores(model, name, [row for row, _ in pairs], scores))
        after = replace(after, models=judged)
        even = [_with_scores(m, name, m.rows, [0.5] * len(m.rows)) for m in before.models]
        before = replace(before, models=even)
    return before, after


def _with_scores(
    model: Model, name: str, rows: list[dict[str, Any]], scores: Sequence[float | None]
) -> Model:
    scored = []
    for row, score in zip(rows, scores, strict=True):
        values = {key: v for key, v in row["values"].items() if key.partition("/")[0] != name}
        values |= {} if score is None else {name: score}
        scored.append(row | {"values": values, "scored_by": row["scored_by"] | {name: "asked"}})
    return replace(model, rows=scored)


if __name__ == "__main__":
    sys.exit(main())
