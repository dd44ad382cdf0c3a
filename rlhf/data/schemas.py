"""What a row means, in each of the schemas that other trainers use."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rlhf.config.schema import DataConfig
from rlhf.data.columns import known_columns, plain_name
from rlhf.data.episode import common_length
from rlhf.data.tables import Row
from rlhf.errors import UserError, suggest

Messages = list[dict[str, Any]]
Content = str | Messages

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_CONVERSATIONS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")


def fill(template: str, values: Mapping[str, Any]) -> str:
    """One pass, so braces in the values stay text; so do those in the template that name no value."""
    known = {plain_name(name): value for name, value in values.items()} | dict(values)
    return PLACEHOLDER.sub(
        lambda m: str(known.get(m[1], known.get(plain_name(m[1]), m[0]))), template
    )


class Fields:
    """A row, with the columns that have a meaning under their own names whatever the file's spelling."""

    def __init__(self, row: Row, data: DataConfig) -> None:
        self._data, self.where = data, row.where
        self.notices: list[str] = []
        wanted = known_columns(data).spellings
        self.values: dict[str, Any] = {}
        for name, value in row.values.items():
            known = wanted.get(plain_name(name), name.strip())
            known = name if known in row.values else known
            if known in self.values:
                raise self.fault(f"two columns are called {known}. Rename one.")
            self.values[known] = value
        self._is_verl = "data_source" in self.values and isinstance(
            self.values.get("reward_model"), dict
        )

    def fault(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}")

    def has(self, column: str) -> bool:
        return self.values.get(column) is not None

    def columns(self) -> dict[str, Any]:
        """What the reward is given."""
        column = self._data.answer_column
        if self._is_verl and (column is None or column.partition(".")[0] not in self.values):
            return self.values | {"answer": self.values["reward_model"].get("ground_truth")}
        return self.values | (
            {} if column is None else {"answer": _as_text(self._get(column, "data.answer_column"))}
        )

    @property
    def prompt_column(self) -> str | None:
        """None when the row has no prompt of its own, and no other column was asked for."""
        column = self._data.prompt_column
        if self._is_verl and column.partition(".")[0] not in self.values:
            return "prompt"
        if column != "prompt" or self.has(column):
            return column
        # OpenRLHF's name. Beside Alpaca's instruction it is only half of a prompt.
        return "input" if self.has("input") and "instruction" not in self.values else None

    def prompt(self) -> Content:
        """Of a row that holds a whole exchange, what comes before its last reply."""
        if self.prompt_column is None and (conversation := self.conversation()) is not None:
            return self._before_last_reply(conversation)
        if self.prompt_column is None and self.has(self._data.chosen_column):
            return self.pair()[0]
        return self.content(self.prompt_column or "prompt", "data.prompt_column")

    def chat_options(self) -> dict[str, Any]:
        """For the chat template, with the row's tools if it describes any."""
        tools = self.values.get("tools")
        with suppress(ValueError):
            tools = json.loads(tools) if isinstance(tools, str) else tools
        has_tools = (
            isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
        )
        return self._data.chat_template_kwargs | ({"tools": tools} if has_tools else {})

    def conversation(self) -> Messages | None:
        column = next(filter(self.has, _CONVERSATIONS), None)
        return (
            None
            if column is None
            else self._messages(self._get(column, "data.prompt_column"), column)
        )

    def pair(self) -> tuple[Content, Content, Content]:
        """The prompt, and the chosen and rejected continuation."""
        data = self._data
        chosen: Any = self.content(data.chosen_column, "data.chosen_column")
        rejected: Any = self.content(data.rejected_column, "data.rejected_column")
        if type(chosen) is not type(rejected):
            raise self.fault(
                f"{data.chosen_column} and {data.rejected_column} must both be text, or both messages."
            )
        # Some sets have a prompt column, and still repeat the prompt in both exchanges.
        is_whole = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
        if not is_whole and self.prompt_column is not None:
            return self.prompt(), chosen, rejected
        shared = common_length(chosen[:-1], rejected[:-1])
        if isinstance(chosen, str):
            shared = (
                len(chosen[:shared].rpartition(" ")[0]) or shared
            )  # at a word's start, where there are words
        if not shared:
            raise self.fault(
                f"it has no {data.prompt_column} column, and its chosen and rejected texts have no start in common. "
                f"Set data.prompt_column to one of: {', '.join(self.values)}."
            )
        return chosen[:shared], chosen[shared:], rejected[shared:]

    def number(self, column: str, default: float) -> float:
        try:
            number = (
                float(self.values[column]) if self.values.get(column) not in (None, "") else default
            )
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise self.fault(
                f"{column} is {self.values[column]!r}. It must be a number, with a point for decimals."
            )
        return number

    def content(self, column: str, key: str) -> Content:
        value = _as_text(self._get(column, key))
        return value if isinstance(value, str) else self._messages(value, column)

    def _get(self, column: str, key: str) -> Any:
        """`a.b` reaches into a column that holds an object."""
        value: Any = self.values
        for name in [column] if column in self.values else column.split("."):
            if not isinstance(value, dict) or name not in value:
                listing = ", ".join(self.values)
                raise self.fault(
                    f"there is no column {column}.{suggest(column, self.values)} Set {key} to one of: {listing}."
                )
            value = value[name]
        if value in (None, []) or value != value or (isinstance(value, str) and not value.strip()):
            raise self.fault(
                f"there is nothing in the column {column}. Fill it in, or remove the row."
            )
        return value

    def _messages(self, value: Any, column: str) -> Messages:
        if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
            raise self.fault(
                f"{column} must be text, or a list of {{role, content}} or {{from, value}} messages."
            )
        messages = []
        for given in value:
            message = {plain_name(name): item for name, item in given.items() if item is not None}
            role = str(message.pop("from", None) or message.get("role")).strip().lower()
            text = _as_text(
                message.pop(
                    "value", message.get("content", "" if "tool_calls" in message else None)
                )
            )
            if isinstance(text, list) and all(
                isinstance(part, dict) and part.get("type") == "text" for part in text
            ):
                text = "".join(str(part.get("text")) for part in text)
            if _ROLES.get(role, role) not in _KNOWN_ROLES or not isinstance(text, str):
                raise self.fault(
                    f"each message in {column} needs text, and a role of: {', '.join([*_KNOWN_ROLES, *_ROLES])}."
                )
            messages.append(message | {"role": _ROLES.get(role, role), "content": text})
        return messages

    def _before_last_reply(self, messages: Messages) -> Messages:
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not prompt:
            raise self.fault("the conversation has nothing before its reply.")
        return prompt


def _as_text(value: Any) -> Any:
    """A number as it would have been typed: 18.0 is 18, and 1e-05 is 0.00001."""
    if type(value) in (int, float, Decimal) and value == value:
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return value
