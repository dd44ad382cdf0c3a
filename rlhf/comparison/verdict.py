"""Compare two sides prompt by prompt, or rank several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import numpy as np

from rlhf.checkpoint.best import MOST_UNSCORED
from rlhf.checkpoint.logs import read_log
from rlhf.comparison.evaluations import Pairing
from rlhf.comparison.gains import Breakdown, explain, pass_rates
from rlhf.comparison.parting import OVER_OPTIMISED
from rlhf.comparison.reward_models import evaluation_at, reward_model_lines
from rlhf.comparison.sides import Model, Side, find_model, group_seeds, start_of
from rlhf.comparison.statistics import Difference, paired_difference
from rlhf.comparison.yardsticks import TASK, deciding_settings, is_same, trains_on_a_model
from rlhf.config.schema.run import is_lower_better
from rlhf.errors import UserError, suggest


class NotComparable(UserError):
    """The stored evaluations do not say which side is better. A new one might."""


@dataclass(frozen=True)
class Comparison:
    """All that is known of one side against another.

    Attributes:
        measure: What the verdict is about.
        measures: How each measure differs, by its name after `eval/`.
        judged: The measures whose verdicts are told: `measure`, the reward and the judges.
        held_out: Those of them that are judges of `eval.rewards`.
        breakdown: Where the difference in `measure` came from.
        notes: What else a reader of the verdict must know.
    """

    before: Side
    after: Side
    measure: str
    measures: dict[str, Difference]
    judged: list[str]
    held_out: list[str]
    breakdown: Breakdown
    notes: list[str]

    @property
    def main(self) -> Difference:
        return self.measures[self.measure]


def shared_yardsticks(models: Sequence[Model]) -> list[str]:
    """Return the names of the reward and the judges that scored all the models alike."""
    known = [model.yardsticks for model in models]
    shared = [
        name
        for name in known[-1]
        if all(is_same(one.get(name), other.get(name)) for one, other in product(known, repeat=2))
    ]
    unmarked = [model for model in models if model.rows and "prompt_key" not in model.rows[0]]
    # A run's config is that of its latest command, which may not be what scored its older rows.
    resumed = {model.run for model in models if model.rows and "prompt_key" in model.rows[0]}
    if any(model.run and model.run in resumed for model in unmarked):
        return []
    if len({model.reward_code for model in unmarked} - {None}) > 1:
        return [name for name in shared if name != TASK]
    return shared


def check_comparable(models: Sequence[Model]) -> list[str]:
    """Return `shared_yardsticks`, or say why the models' evaluations cannot be compared."""
    for model in models:
        if not model.rows:
            raise NotComparable(f"No scores of single prompts are stored for {_at_step(model)}.")
    shared = shared_yardsticks(models)
    if not shared:
        pairs = (pair for pair in combinations(models, 2) if not shared_yardsticks(pair))
        first, second = next(pairs, (models[0], models[-1]))
        one, other = (
            deciding_settings(model.config, TASK, "response" not in model.rows[0])
            for model in (first, second)
        )
        keys = sorted(key for key in one | other if one.get(key) != other.get(key))
        cause = f"differ in {', '.join(keys)}" if keys else "were scored by other code or settings"
        raise NotComparable(f"The evaluations of {_at_step(first)} and {_at_step(second)} {cause}.")
    pairing = _paired(models[:1], models[1:])
    if not pairing.prompts or 2 * len(pairing.prompts) < pairing.fewest_prompts:
        raise NotComparable(
            f"The evaluations have only {len(pairing.prompts)} of their {pairing.fewest_prompts} "
            "prompts in common."
        )
    return shared


def _paired(before: Sequence[Model], after: Sequence[Model]) -> Pairing:
    return Pairing([model.rows for model in before], [model.rows for model in after])


def _at_step(model: Model) -> str:
    return f"step {model.step} of {model.name}" if model.step else model.name


def compare(before: Side, after: Side, measure: str | None = None) -> Comparison:
    """Compare two sides by their evaluations, on `measure` or else on the one that says most."""
    shared = check_comparable([*before.models, *after.models])
    pairing = _paired(before.models, after.models)
    config = after.models[0].config
    all_judges = {name for model in after.models for name in model.yardsticks} - {TASK}
    measures = {}
    notes = []
    for name in pairing.names:
        owner = name.partition("/")[0] if name.partition("/")[0] in all_judges else TASK
        if owner not in shared and name not in ("length", "finished"):
            continue
        found = paired_difference(*pairing.scores(name), direction=_direction(name, shared))
        if found is not None:
            measures[name] = found
    if TASK in shared:
        rates = {name: paired_difference(*both) for name, both in pass_rates(pairing).items()}
        measures |= {name: found for name, found in rates.items() if found is not None}
    else:
        notes.append("The two were scored with different rewards, so only the judges compare.")

    held_out = [name for name in shared if name != TASK and name in measures]
    own = [TASK, "teacher_kl", "accuracy", "likelihood_accuracy", "loss"]
    if config.get("stage") == "sft":
        own = [TASK, "loss"]
    own = [name for name in own if name in measures][:1]
    # A reward model cannot vouch for a policy that was trained against it.
    judged = [*held_out, *own] if trains_on_a_model(config) else [*own, *held_out]
    if measure is not None:
        judged = list(dict.fromkeys([_known_measure(measure, measures), *judged]))
    if not judged:
        raise NotComparable("No prompt has a score on both sides.")
    for name in judged:
        if (share := pairing.unscored_share(name)) > MOST_UNSCORED:
            measures[name] = replace(
                measures[name], verdict="unclear", prompts_needed=None, seeds_needed=None
            )
            notes.append(
                f"On one side {share:.0%} of the responses have no eval/{name}, and those could "
                "change its verdict. To count a response as wrong, give it a low score."
            )
        elif measures[name].prompts < (1 - MOST_UNSCORED) * len(pairing.prompts):
            notes.append(
                f"eval/{name} covers only {measures[name].prompts} of the {len(pairing.prompts)} "
                "prompts. The others have no score on either side."
            )
    notes += _notes(before, after, held_out)

    main = judged[0]
    breakdown = Breakdown()
    if "response" not in after.models[0].rows[0]:
        _check_same_tokens(pairing)
    elif main in pairing.names:  # pass@k belongs to no one response
        logged = [name for name in measures if name.partition("/")[0] not in all_judges]
        breakdown = explain(pairing, main, _direction(main, shared), logged)
    return Comparison(before, after, main, measures, judged, held_out, breakdown, notes)


def against_start(path: Path, best: bool = False) -> Comparison:
    """Compare a run, or one of its checkpoints, with its step 0 by what the run has stored."""
    side = Side(str(path), [find_model(path, best)])
    if side.models[0].step == 0:
        raise NotComparable(f"{path} has no trained step to compare with its start.")
    return compare(start_of(side), side)


def _check_same_tokens(pairing: Pairing) -> None:
    for both in pairing.pooled:
        before, after = ({row.get("tokens") for row in rows} for rows in both)
        if before != after:
            raise UserError(
                "The two read the examples as different tokens, so their losses do not compare. "
                "To compare their responses, add a reward, as in reward.function=FILE.py:NAME."
            )


def _direction(name: str, judged: Sequence[str]) -> int:
    if name in judged:
        return 1
    if is_lower_better(name):
        return -1
    return int(name.endswith(("accuracy", "success")))


def _known_measure(measure: str, measures: dict[str, Difference]) -> str:
    name = measure.removeprefix("eval/")
    choices = [known for known, found in measures.items() if found.verdict is not None]
    if name not in choices:
        raise NotComparable(
            f"--measure {measure} is not among the scores that both sides have: "
            f"{', '.join(choices)}.{suggest(name, choices)}"
        )
    return name


def _notes(before: Side, after: Side, held_out: list[str]) -> list[str]:
    notes = []
    for model in after.models:
        if model.run and model.config.get("stage") == "reward_model":
            seed = f"Seed {model.config.get('run.seed')}: " * (len(after.models) > 1)
            lines = reward_model_lines(evaluation_at(model.run, model.step))
            notes += [seed + line for line in lines]
    models = [*before.models, *after.models]
    stand_ins = [model for model in models if model.is_chosen]
    if stand_ins:
        rows = [row["step"] == model.step for model in stand_ins for row in model.rows]
        notes.append(
            "These prompts chose the best step, so each judges the step that led on the prompts "
            f"before it. For {fmean(rows):.0%} of them that is the best step itself."
        )
    configs = [model.config for model in models]
    if len(models) == 2 and len(group_seeds(configs)) == 1:
        notes.append(
            "The two runs differ only in their seed. To judge them together against their start, "
            "name a folder that holds both."
        )
    for model in after.models:
        findings = read_log(model.run / "diagnoses.jsonl") if model.run else ()
        for finding in findings:
            if finding.get("name") == OVER_OPTIMISED and finding["step"] <= (model.step or 0):
                seed = f"Seed {model.config.get('run.seed')}: " * (len(after.models) > 1)
                notes.append(seed + finding["message"])
    if trains_on_a_model(configs[-1]) and not held_out:
        notes.append(
            "Any gain is unverified: the model that scores these responses is the one that the "
            "policy was trained to please. Name a judge that is not trained on in eval.rewards."
        )
    return notes


@dataclass(frozen=True)
class Rank:
    """A side's line in a ranking. A difference is None where the evaluations do not give it."""

    side: Side
    mean: float | None
    against_start: Difference | None
    against_leader: Difference | None


@dataclass(frozen=True)
class Ranking:
    """Sides from the best to the worst by `measure`, unless there is an `obstacle` to that."""

    measure: str
    ranks: list[Rank]
    obstacle: str | None = None


def rank(sides: Sequence[Side], measure: str | None = None) -> Ranking:
    """Rank sides by their mean on the prompts that all of them were evaluated on."""
    obstacle = None
    try:
        check_comparable([model for side in sides for model in side.models])
        together = Side("", [model for side in sides[:-1] for model in side.models])
        measure = compare(together, sides[-1], measure).measure
        for side in sides[1:]:
            if _paired(sides[0].models, side.models).unscored_share(measure) > MOST_UNSCORED:
                raise NotComparable(f"Too many responses have no eval/{measure}.")
    except UserError as error:
        obstacle = str(error)

    ranks = []
    for side in sides:
        try:
            gain = compare(start_of(side), side, measure)
            measure = gain.measure
            ranks.append(Rank(side, gain.main.after, gain.main, None))
        except UserError:
            ranks.append(Rank(side, None, None, None))
    if obstacle is not None or measure is None:
        return Ranking(measure or TASK, ranks, obstacle)

    # The leader is picked on these very prompts, so all the pairs share the error rate.
    pairing = _paired(sides[0].models, [model for side in sides[1:] for model in side.models])
    ends = np.cumsum([len(side.models) for side in sides])[:-1]
    scores = np.split(
        np.concatenate(pass_rates(pairing).get(measure) or pairing.scores(measure)), ends
    )
    direction = -1 if is_lower_better(measure) else 1
    means = [float(np.nanmean(side)) for side in scores]
    order = sorted(range(len(sides)), key=lambda index: -direction * means[index])
    ranked = []
    for index in order:
        gap = paired_difference(
            scores[order[0]], scores[index], direction, math.comb(len(sides), 2)
        )
        gap = None if index == order[0] else gap
        ranked.append(replace(ranks[index], mean=means[index], against_leader=gap))
    return Ranking(measure, ranked)
