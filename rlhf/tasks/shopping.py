"""The stalls of the shopping task, and labels from a shopper who gets the right kind of thing without a look at it."""

import random
from typing import Any, NamedTuple

_KINDS = {
    "fruit": ("apples", "pears", "plums", "peaches", "cherries", "grapes"),
    "vegetables": ("carrots", "onions", "leeks", "potatoes", "cabbages", "turnips"),
    "fish": ("salmon", "trout", "cod", "herring", "tuna", "sardines"),
    "flowers": ("roses", "tulips", "lilies", "daisies", "orchids", "violets"),
}
_SOUND = ("fresh", "fine", "good", "lovely", "perfect", "excellent")
_SPOILT = ("rotten", "mouldy", "spoiled", "stale", "smelly", "decayed")
_OFFERS = ("{0} {1}", "some {0} {1}", "buy {0} {1}", "{1}, all {0}", "the {0} {1}")
_NEEDS = ("We need {}.", "Next: {}.", "Get {}.", "The list says {}.")


class Stall(NamedTuple):
    observation: dict[str, Any]
    matching: list[int]  # the choices in stock that are of the kind asked for
    right: int  # the one of them that is sound


def stall(rng: random.Random, left: int) -> Stall:
    """Two to five offers, with `left` things still to buy."""
    kind, other = rng.sample(list(_KINDS), 2)
    offers = [(kind, _SOUND, True), *[(kind, _SPOILT, True)] * rng.choice((0, 1, 1, 2))]
    offers += [
        (other, rng.choice((_SOUND, _SPOILT)), True),
        *[(kind, _SOUND, False)] * (rng.random() < 0.3),
    ]
    rng.shuffle(offers)
    observation = {
        "state": f"{left} to buy. {rng.choice(_NEEDS).format(kind)}",
        "question": "Which?",
        "choices": [
            rng.choice(_OFFERS).format(rng.choice(looks), rng.choice(_KINDS[of]))
            for of, looks, _ in offers
        ],
        "mask": [in_stock for _, _, in_stock in offers],
    }
    matching = [index for index, (of, _, in_stock) in enumerate(offers) if of == kind and in_stock]
    return Stall(observation, matching, offers.index((kind, _SOUND, True)))


def shopping_labels() -> dict[str, list[dict[str, Any]]]:
    rng = random.Random(0)
    stalls = [stall(rng, rng.randint(1, 3)) for _ in range(1000)]
    rows = [found.observation | {"label": rng.choice(found.matching)} for found in stalls]
    return {"test": rows[:200], "train": rows[200:]}
