"""Data sets that are made on the spot, named in a config as `builtin:NAME`."""

import itertools
import random
from collections.abc import Callable
from typing import Any

from rlhf.envs.tasks.functions import list_functions
from rlhf.envs.tasks.shapes import shapes
from rlhf.envs.tasks.shopping import shopping_labels

Splits = dict[str, list[dict[str, Any]]]

_NAMES = ("Ava", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivan", "June", "Kofi", "Lena")
_THINGS = ("apples", "books", "coins", "pens", "shells", "stamps", "marbles", "cards")
_STORIES = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} finds {a} {things} on Monday and {b} {things} on Tuesday. "
        "How many {things} does {name} find in total?",
        "{name} has {a} red {things} and {b} blue {things}. "
        "How many {things} does {name} have in total?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have left?",
    ),
    "*": (
        "{name} has {a} bags with {b} {things} in each. How many {things} are there in all?",
        "{name} buys {b} {things} a day for {a} days. How many {things} is that?",
    ),
}
_OPINIONS = {
    "kind": (
        "moving",
        "clever",
        "charming",
        "beautiful",
        "funny",
        "fresh",
        "gripping",
        "warm",
        "honest",
        "elegant",
    ),
    "harsh": (
        "dull",
        "clumsy",
        "shallow",
        "tedious",
        "silly",
        "stale",
        "confusing",
        "cold",
        "lazy",
        "forgettable",
    ),
}
_FEELINGS = {
    "kind": ("happy", "hopeful", "proud", "cheerful", "grateful"),
    "harsh": ("bored", "angry", "tired", "annoyed", "uneasy"),
}
_DEGREES = ("", "", "very ", "rather ", "truly ", "oddly ", "quite ")
_ASIDES = (
    "",
    "",
    " from start to finish",
    " in the second half",
    ", as I had expected",
    " most of the time",
)


def word_problems() -> Splits:
    """Make one-step sums on single digits. No test sum occurs in training, in any story."""
    rng = random.Random(0)
    pairs = list(itertools.combinations(range(2, 10), 2))
    sums = [
        *(("+", a, b, a + b) for b, a in pairs),
        *(("-", a, b, a - b) for b, a in pairs),
        *(("*", a, b, a * b) for b, a in pairs),
    ]
    rng.shuffle(sums)

    def as_row(operation: str, a: int, b: int, result: int) -> dict[str, str]:
        story = rng.choice(_STORIES[operation])
        question = story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)
        return {"question": question, "answer": str(result)}

    return {
        "test": [as_row(*problem) for problem in sums[:24] * 4],
        "train": [as_row(*problem) for problem in sums[24:] * 40],
    }


def review_openings() -> Splits:
    """Make the neutral first words of film reviews."""
    leads = (
        "",
        "Honestly, ",
        "To me, ",
        "In the end, ",
        "I think ",
        "Overall, ",
        "We agreed that ",
        "At first ",
    )
    subjects = (
        "movie",
        "film",
        "plot",
        "acting",
        "ending",
        "script",
        "music",
        "cast",
        "sequel",
        "story",
        "dialogue",
    )
    verbs = ("was", "is", "felt", "seemed", "turned out to be", "left me", "made me")
    openings = [
        f"{lead}the {subject} {verb}"
        for lead, subject, verb in itertools.product(leads, subjects, verbs)
    ]
    random.Random(0).shuffle(openings)
    rows = [{"prompt": opening[0].upper() + opening[1:]} for opening in openings]
    return {"test": rows[:96], "train": rows[96:]}


def reviews() -> Splits:
    """Give each opening a kind and a harsh ending. The completion is one of them, by chance."""
    rng = random.Random(0)

    def ending(opening: str, tone: str) -> str:
        words = _FEELINGS[tone] if opening.endswith(" me") else _OPINIONS[tone]
        first, second = rng.sample(words, 2)
        degree = rng.choice(_DEGREES)
        addition = rng.choice(("", f" and {second}"))
        aside = rng.choice(_ASIDES)
        return f" {degree}{first}{addition}{aside}."

    def finish(row: dict[str, str]) -> dict[str, str]:
        endings = {
            "chosen": ending(row["prompt"], "kind"),
            "rejected": ending(row["prompt"], "harsh"),
        }
        return row | endings | {"completion": rng.choice(list(endings.values()))}

    return {split: [finish(row) for row in rows] for split, rows in review_openings().items()}


def secret_numbers() -> Splits:
    """Make one row for each secret of the guessing game. The prompt does not give it away."""
    # Without examples, a small model hardly ever writes a digit.
    prompt = "Find my number among 3 6 1 5 2 7 4. Higher 6 Lower 2 Higher 5 Lower 3 Start"
    rows = [{"prompt": prompt, "secret": str(n)} for n in range(1, 8)]
    return {"test": rows, "train": rows}


def no_rows() -> Splits:
    """Stand in for the data of an environment that draws its tasks. No model reads these."""
    row = {"prompt": "?"}
    return {"train": [row], "validation": [row] * 1000}


GENERATED: dict[str, Callable[[], Splits]] = {
    "none": no_rows,
    "word_problems": word_problems,
    "review_openings": review_openings,
    "reviews": reviews,
    "shopping_labels": shopping_labels,
    "secret_numbers": secret_numbers,
    "shapes": shapes,
    "list_functions": list_functions,
}
