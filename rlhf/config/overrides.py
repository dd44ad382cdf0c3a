"""Read command-line overrides. They follow Hydra's grammar, except that text is taken as typed."""

import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rlhf.config.keys import takes_text, takes_text_list
from rlhf.errors import UserError, first_line

# This matches a quoted string, which is left alone, or an unquoted word that is a list's item.
_LIST_ITEM = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|(?<=[\[,])\s*([\w.+-]+)\s*(?=[,\]])"""
)


@dataclass(frozen=True)
class Override:
    """One change to the config."""

    key: str
    value: Any
    prefix: str = ""  # This is "+" or "++" to add, and "~" to delete.

    def __str__(self) -> str:
        """Return the override in Hydra's grammar."""
        if self.prefix == "~" and self.value is None:
            return f"~{self.key}"
        return f"{self.prefix}{self.key}={_format_value(self.value)}"


def parse_override(argument: str) -> Override:
    """Read one argument as the user typed it."""
    prefix, key, text = _split(argument)
    if text is None:
        if prefix == "~":
            return Override(key, None, prefix)
        raise UserError(
            f"Cannot read the argument {argument!r}: write key=value, or +recipe=NAME for a recipe."
        )
    if _is_plain_text(key, text):
        # Hydra's grammar would trip over braces and commas, and would turn 007 into 7.
        return Override(key, text, prefix)
    if takes_text_list(key):
        text = _quote_list_items(text)
    try:
        parsed = _parse_value(text)
    except HydraException as error:
        raise UserError(
            f"Cannot read the value of {key}: {first_line(error)}. "
            "Put text in quotes: key=\"'...'\"."
        ) from error
    if parsed.is_sweep_override():
        raise UserError(
            f"{key} is given several values. Give one, write a list as [a,b], or add --multirun."
        )
    value = parsed.value()
    if key == "rollout.stop":
        value = _with_line_breaks(value)
    return Override(key, value, prefix)


def is_sweep(argument: str) -> bool:
    """Whether the argument gives several values in Hydra's grammar, as `run.seed=0,1` does."""
    _, _, text = _split(argument)
    try:
        return text is not None and _parse_value(text).is_sweep_override()
    except HydraException:
        return False  # It is plain text, or a mistake that `parse_override` will name.


def to_hydra_grammar(argument: str, *, allow_sweep: bool) -> str:
    """Quote the text in an argument, so that Hydra's sweepers pass it on unchanged."""
    prefix, key, text = _split(argument)
    if text is not None and takes_text_list(key):
        return f"{prefix}{key}={_quote_list_items(text)}"
    if allow_sweep and is_sweep(argument):
        return argument
    override = parse_override(argument)
    if text is not None and _is_plain_text(key, text):
        return str(override)
    return argument


def from_hydra_grammar(argument: str) -> str:
    """Quote the text that a sweeper wrote with Hydra's escapes, so that it is not read as typed."""
    prefix, key, text = _split(argument)
    if text is None or not _is_plain_text(key, text):
        return argument
    return str(Override(key, str(_parse_value(text).value()), prefix))


def key_of(argument: str) -> str:
    """Return the key that an argument sets or deletes."""
    return _split(argument)[1]


def _split(argument: str) -> tuple[str, str, str | None]:
    """Return the prefix, the key, and the text after `=` if there is one."""
    name, equals, text = argument.partition("=")
    key = name.lstrip("+~")
    prefix = name.removesuffix(key)
    return prefix, key, text if equals else None


def _is_plain_text(key: str, text: str) -> bool:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_quoted or text == "null":
        return False
    if key == "recipe":
        return not (text.startswith("[") and text.endswith("]"))
    return takes_text(key)


def _parse_value(text: str) -> HydraOverride:
    return OverridesParser.create().parse_override(f"key={text}")


def _quote_list_items(text: str) -> str:
    if re.fullmatch(r"[\w.+-]+", text) and text != "null":
        return f"['{text}']"
    return _LIST_ITEM.sub(lambda match: f"'{match[1]}'" if match[1] else match[0], text)


def _with_line_breaks(value: Any) -> Any:
    """Expand the escapes of a line break and a tab, which Hydra's grammar cannot write."""
    if isinstance(value, list):
        return [_with_line_breaks(item) for item in value]
    if isinstance(value, str):
        return value.replace("\\n", "\n").replace("\\t", "\t")
    return value


def _format_value(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return "[" + ",".join(_format_value(item) for item in value) + "]"
    if isinstance(value, dict):
        items = [f"{key}:{_format_value(item)}" for key, item in value.items()]
        return "{" + ",".join(items) + "}"
    return str(value)
