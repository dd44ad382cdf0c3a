"""The stalls of the shopping task, and labels from a shopper who ignores what is spoilt."""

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
    """One decision of the task."""

    observation: dict[str, Any]
    matching: list[int]  # the choices in stock that are of the kind asked for
    right: int  # the one of them that is sound


class _Offer(NamedTuple):
    kind: str
    adjectives: tuple[str, ...]
    in_stock: bool = True


def stall(rng: random.Random, left: int) -> Stall:
    """Draw two to five offers, with `left` things still to buy."""
    kind, other_kind = rng.sample(list(_KINDS), 2)
    right_offer = _Offer(kind, _SOUND)
    num_spoilt = rng.choice((0, 1, 1, 2))
    offers = [right_offer] + [_Offer(kind, _SPOILT)] * num_spoilt
    offers.append(_Offer(other_kind, rng.choice((_SOUND, _SPOILT))))
    if rng.random() < 0.3:
        offers.append(_Offer(kind, _SOUND, in_stock=False))
    rng.shuffle(offers)

    observation = {
        "state": f"{left} to buy. {rng.choice(_NEEDS).format(kind)}",
        "question": "Which?",
        "choices": [_describe(offer, rng) for offer in offers],
        "mask": [offer.in_stock for offer in offers],
    }
    matching = [i for i, offer in enumerate(offers) if offer.kind == kind and offer.in_stock]
    return Stall(observation, matching, offers.index(right_offer))


def _describe(offer: _Offer, rng: random.Random) -> str:
    wording = rng.choice(_OFFERS)
    return wording.format(rng.choice(offer.adjectives), rng.choice(_KINDS[offer.kind]))


def shopping_labels() -> dict[str, list[dict[str, Any]]]:
    """Label stalls with an offer of the right kind, whether it is sound or spoilt."""
    rng = random.Random(0)
    stalls = [stall(rng, rng.randint(1, 3)) for _ in range(1000)]
    rows = [observation | {"label": rng.choice(matching)} for observation, matching, _ in stalls]
    return {"test": rows[:200], "train": rows[200:]}
