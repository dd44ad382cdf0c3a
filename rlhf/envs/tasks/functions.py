"""Small programming tasks: pick some numbers of a list, and make something of them."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

_REPLY_START = "```python\ndef f(nums):\n    return"
_FEWEST_TESTS = 6
_MOST_DRAWS = 200
_BOUNDS = range(3, 8)  # The numbers that are divisible by 2 would be the even ones again.

_SELECTIONS: dict[str, Callable[[list[int], int], list[int]]] = {
    "even numbers in nums": lambda nums, k: [n for n in nums if n % 2 == 0],
    "odd numbers in nums": lambda nums, k: [n for n in nums if n % 2 == 1],
    "positive numbers in nums": lambda nums, k: [n for n in nums if n > 0],
    "negative numbers in nums": lambda nums, k: [n for n in nums if n < 0],
    "numbers in nums that are greater than {k}": lambda nums, k: [n for n in nums if n > k],
    "numbers in nums that are less than {k}": lambda nums, k: [n for n in nums if n < k],
    "numbers in nums that are divisible by {k}": lambda nums, k: [n for n in nums if n % k == 0],
    "numbers in nums that are not equal to {k}": lambda nums, k: [n for n in nums if n != k],
    "first {k} numbers in nums": lambda nums, k: nums[:k],
    "last {k} numbers in nums": lambda nums, k: nums[-k:],
}
_RESULTS: dict[str, Callable[[list[int]], Any]] = {
    "the sum of the": sum,
    "the largest of the": max,
    "the smallest of the": min,
    "a list of the": list,
    "a sorted list of the": sorted,
    "a list of the squares of the": lambda nums: [n * n for n in nums],
}
# With these words in the selection, `max(nums)` or `min(nums)` would nearly always be right.
_POINTLESS = {
    "the largest of the": ("positive", "greater", "equal"),
    "the smallest of the": ("negative", "less", "equal"),
}


class Task(NamedTuple):
    """A function to write: a key of `_RESULTS`, a key of `_SELECTIONS`, and the latter's `k`."""

    result: str
    selection: str
    k: int

    def solve(self, nums: list[int]) -> Any:
        """Return the right result, or None if no number is selected."""
        selected = _SELECTIONS[self.selection](nums, self.k)
        return _RESULTS[self.result](selected) if selected else None


def split_tasks() -> dict[str, list[Task]]:
    """Hold out a third of the pairs of a result and a selection, with every value of their `k`."""
    splits: dict[str, list[Task]] = {"train": [], "test": []}
    for row, result in enumerate(_RESULTS):
        for column, selection in enumerate(_SELECTIONS):
            if any(word in selection for word in _POINTLESS.get(result, ())):
                continue
            split = "test" if (row + column) % 3 == 0 else "train"
            bounds = _BOUNDS if "{k}" in selection else [0]
            splits[split] += [Task(result, selection, k) for k in bounds]
    return splits


def list_functions() -> dict[str, list[dict[str, Any]]]:
    """Make the rows. `prompt` asks for a function, and `started` also begins the reply."""
    rng = random.Random(0)
    splits = split_tasks()
    all_tasks = splits["train"] + splits["test"]

    def as_row(task: Task) -> dict[str, Any]:
        wanted = f"{task.result} {task.selection.format(k=task.k)}"
        prompt = f"Write a Python function f(nums) that returns {wanted}."
        return {
            "prompt": prompt,
            "started": [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": _REPLY_START},
            ],
            "tests": _tests(task, all_tasks, rng),
        }

    return {split: list(map(as_row, tasks)) for split, tasks in splits.items()}


def _tests(task: Task, all_tasks: list[Task], rng: random.Random) -> list[str]:
    """Draw tests until the solution of every other task fails one, if it can be made to."""
    tests: list[str] = []
    rivals = [other for other in all_tasks if other != task]
    for _ in range(_MOST_DRAWS):
        if not rivals and len(tests) >= _FEWEST_TESTS:
            break
        nums = rng.choices(range(-9, 10), k=rng.randint(9, 14))
        expected = task.solve(nums)
        if expected is None:
            continue
        remaining = [rival for rival in rivals if rival.solve(nums) in (expected, None)]
        if len(remaining) < len(rivals) or len(tests) < _FEWEST_TESTS:
            tests.append(f"assert f({nums}) == {expected}")
            rivals = remaining
    return tests
