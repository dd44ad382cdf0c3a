"""A data row's columns, as samples.jsonl holds them."""

import json
from typing import Any

from rlhf.config.secrets import redact_credentials
from rlhf.data.prompts import Prompt

# Each sample repeats its row, and a column of tests or documents may be of any size.
_MAX_CHARACTERS = 1000


def loggable_columns(prompt: Prompt) -> dict[str, Any]:
    """Return the row's columns as JSON values, without the prompt, which is logged anyway."""
    return {
        name: _loggable(value)
        for name, value in prompt.columns.items()
        if not (isinstance(value, str | list) and value == prompt.content)
    }


def _loggable(value: Any) -> Any:
    text = value
    if not isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=_describe)
    if len(text) > _MAX_CHARACTERS:
        # Half a secret could not be found later.
        return redact_credentials(text)[:_MAX_CHARACTERS] + "…"
    return value if isinstance(value, str) else json.loads(text)


def _describe(value: Any) -> str:
    """Spell a date or a decimal. Of bytes, an image or any other object, give only the type."""
    has_own_text = type(value).__str__ is not object.__str__ and not isinstance(value, bytes)
    return str(value) if has_own_text else f"<{type(value).__name__}>"
