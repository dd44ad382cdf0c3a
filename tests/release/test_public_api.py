"""Every name that a release made public still takes the same arguments."""

import importlib
import json

import pytest

from tests.helpers.running import ROOT
from tests.release.surface import describe

# The snapshot also holds names of `rlhf.envs` that the manual never showed, and those are free.
SHOWN_ENVS = ("rlhf.envs:", "rlhf.envs.tools:ToolUse", "rlhf.envs.calculator:")
RELEASED = {
    address: description
    for address, description in json.loads(
        (ROOT / "tests/fixtures/release-0.2.0/api.json").read_text()
    ).items()
    if not address.startswith("rlhf.envs") or address.startswith(SHOWN_ENVS)
}
# The changelog gives this one changed default.
_GAE = RELEASED["rlhf.algorithms.advantages:GAE"]
_GAE["parameters"][1][2], _GAE["members"]["lam"]["value"] = "1.0", 1.0
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_promises(released, current):
    """List the ways in which code written for `released` would fail with `current`."""
    problems = []
    if "parameters" in released:
        problems += broken_parameters(released["parameters"], current.get("parameters", []))
    if "value" in released and released != current:
        problems.append(f"the value is no longer {released['value']!r}")
    for part in ("keys", "bases", "fields", "members"):
        missing = set(released.get(part, ())) - set(current.get(part, ()))
        problems += [f"{name} is gone from its {part}" for name in sorted(missing)]
    for name, member in released.get("members", {}).items():
        current_member = current.get("members", {}).get(name, member)
        problems += [f"{name}: {problem}" for problem in broken_promises(member, current_member)]
    return problems


def broken_parameters(released, current):
    problems = []
    places = {name: place for place, (name, *_) in enumerate(current)}
    for place, (name, kind, *default) in enumerate(released):
        if name not in places:
            problems.append(f"{name} is gone")
            continue
        _, current_kind, *current_default = current[places[name]]
        if kind in POSITIONAL and (current_kind not in POSITIONAL or places[name] != place):
            problems.append(f"{name} has moved")
        if default and default != current_default:
            problems.append(f"{name} has another default")
    released_names = {name for name, *_ in released}
    for name, kind, *default in current:
        if name not in released_names and not default and not kind.startswith("VAR_"):
            problems.append(f"{name} is new and required")
    return problems


@pytest.mark.parametrize("address", RELEASED)
def test_a_released_name_keeps_its_signature(address):
    module, name = address.split(":")
    value = getattr(importlib.import_module(module), name)
    assert broken_promises(RELEASED[address], describe(value)) == []


@pytest.mark.parametrize(
    ("later", "problems"),
    [
        (lambda a, b=1, c=2: None, []),
        (lambda a=0, b=1, *, c=2: None, []),
        (lambda a: None, ["b is gone"]),
        (lambda a, b=2: None, ["b has another default"]),
        (lambda a, c=2, b=1: None, ["b has moved"]),
        (lambda a, *, b=1: None, ["b has moved"]),
        (lambda a, b=1, *, c: None, ["c is new and required"]),
    ],
)
def test_only_optional_arguments_may_be_added(later, problems):
    assert broken_promises(describe(lambda a, b=1: None), describe(later)) == problems
