"""What the readers of JSON and of delimited text share.

They stand in for `datasets`, which guesses types and would turn the answer 007 into 7.
"""

from collections.abc import Iterator
from typing import Any

# Each row's values, after the number of the line that it starts on.
Records = Iterator[tuple[int, dict[str, Any]]]

MAX_ROW_CHARACTERS = 2**24
TOO_LONG = (
    f"a row may hold at most {MAX_ROW_CHARACTERS:,} characters. Split it, or write one row a line."
)
