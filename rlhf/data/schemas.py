"""What a row means, in each of the schemas that other trainers use."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rlhf.config.schema import DataConfig
from rlhf.data.columns import CONVERSATION_COLUMNS, known_columns, plain_name
from rlhf.data.episode import common_length
from rlhf.data.messages import (
    Content,
    MessageError,
    Messages,
    normalize_message,
    number_as_text,
    parse_json,
    without_nulls,
)
from rlhf.data.tables import Row
from rlhf.errors import UserError, suggest

PLACEHOLDER = re.compile(r"\{(\w+)\}")
# These steer transformers rather than the template, so a row may not set them.
_RESERVED_OPTIONS = {"conversation", "chat_template", "tokenize", "return_assistant_tokens_mask"}


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Put values into a template's {placeholders}. Any other braces, and a value's, stay text."""
    by_plain_name = {plain_name(name): value for name, value in values.items()}

    def substitute(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if name in values:
            return str(values[name])
        return str(by_plain_name.get(plain_name(name), placeholder[0]))

    return PLACEHOLDER.sub(substitute, template)


class Loss(str):
    """A notice that a row is not used as it is written. With `data.strict` it stops the run."""


class Fields:
    """One row, read under a `data` section.

    Attributes:
        values: The columns. Those with a meaning have the config's spelling, not the file's.
        where: The row's file and line, for messages.
        origin: The row as its table gave it.
        image_column: The value of `data.image_column`.
        notices: What the user should be told about the row, such as a part that is not trained.
        max_tokens: A text that is sure to have more is not tokenized, and raises `TooLong`.
    """

    def __init__(self, row: Row, data: DataConfig) -> None:
        self._data = data
        self._is_padded = row.is_padded
        self.where = row.where
        self.origin = row
        self.image_column = data.image_column
        self.notices: set[str] = set()
        self.max_tokens: int | None = None
        self.values: dict[str, Any] = {}
        spellings = known_columns(data).spellings
        for file_name, value in row.values.items():
            name = spellings.get(plain_name(file_name), file_name.strip())
            if name in row.values:
                name = file_name
            if name in self.values:
                raise self.fault(f"two columns are called {name}. Rename one.")
            self.values[name] = value

    def fault(self, cause: str) -> UserError:
        """Return an error that names the row."""
        return UserError(f"{self.where}: {cause}")

    def has(self, column: str) -> bool:
        return self.values.get(column) is not None

    def columns(self) -> dict[str, Any]:
        """Return what a reward is given: every column, and the answer as `answer`."""
        column = self._data.answer_column
        if self._is_verl_without(column):
            return self.values | {"answer": self.values["reward_model"].get("ground_truth")}
        if column is None:
            return dict(self.values)
        return self.values | {"answer": number_as_text(self._get(column, "data.answer_column"))}

    @property
    def prompt_column(self) -> str | None:
        """The column of the prompt, or None if the row has none and none was asked for."""
        column = self._data.prompt_column
        if self._is_verl_without(column):
            return "prompt"
        if column != "prompt" or self.has(column):
            return column
        if "instruction" not in self.values:
            return "input" if self.has("input") else None  # OpenRLHF's name
        whole_exchanges = (*CONVERSATION_COLUMNS, "text", self._data.chosen_column)
        if self.has("output") and not any(map(self.has, whole_exchanges)):
            return "instruction"  # Alpaca's name
        return None

    def prompt(self) -> Content:
        """Return the prompt. That of a whole exchange is what comes before its last reply."""
        column = self.prompt_column
        if column is None:
            if (conversation := self.conversation()) is not None:
                return self._before_last_reply(conversation)
            if self.has(self._data.chosen_column):
                return self.pair()[0]
        prompt = self.content(column or "prompt", "data.prompt_column")
        if isinstance(prompt, str) and plain_name(column or "") == "instruction":
            alpaca_input = number_as_text(self.side_column("input"))
            if isinstance(alpaca_input, str):
                return f"{prompt}\n\n{alpaca_input}"
        return prompt

    def completion(self) -> Content:
        """Return what SFT learns to write after the prompt."""
        column = self._data.completion_column
        is_alpaca = self.prompt_column == "instruction" and self.has("output")
        if column == "completion" and not self.has(column) and is_alpaca:
            column = "output"
        return self.content(column, "data.completion_column")

    def conversation(self) -> Messages | None:
        """Return the whole exchange, if a column holds one."""
        for column in CONVERSATION_COLUMNS:
            if self.has(column):
                return self._messages(self._get(column, "data.prompt_column"), column)
        return None

    @property
    def has_text_pair(self) -> bool:
        """Whether it is a pair of whole texts, with no prompt beside them."""
        sides = [
            self.values.get(self._data.chosen_column),
            self.values.get(self._data.rejected_column),
        ]
        has_context = self.prompt_column is not None or any(map(self.has, CONVERSATION_COLUMNS))
        return not has_context and all(isinstance(side, str) for side in sides)

    def pair(self, needs_prompt: bool = True) -> tuple[Content, Content, Content]:
        """Return the prompt, and its chosen and rejected continuation, which may be empty."""
        data = self._data
        chosen: Any = self._side(data.chosen_column, "data.chosen_column")
        rejected: Any = self._side(data.rejected_column, "data.rejected_column")
        if type(chosen) is not type(rejected):
            raise self.fault(
                f"{data.chosen_column} and {data.rejected_column} must both be text, or both "
                "messages."
            )
        # Some sets have a prompt column, and still repeat the prompt in both exchanges.
        repeats_prompt = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
        if not repeats_prompt:
            if self.prompt_column is not None:
                return self.prompt(), chosen, rejected
            conversation = self.conversation()
            if conversation and conversation[-1]["role"] != "assistant":
                return conversation, chosen, rejected

        shared = common_length(chosen[:-1], rejected[:-1])
        if isinstance(chosen, str) and (last_space := chosen.rfind(" ", 0, shared)) > 0:
            shared = last_space  # so that no word is cut in two
        if not shared and needs_prompt:
            raise self.fault(
                f"it has no {data.prompt_column} column, and its chosen and rejected texts have no "
                f"start in common. Set data.prompt_column to one of: {', '.join(self.values)}."
            )
        return chosen[:shared], chosen[shared:], rejected[shared:]

    def _side(self, column: str, key: str) -> Content:
        """Return one side of a pair. To say nothing is a response too."""
        value = self.values.get(column)
        return value if isinstance(value, str) else self.content(column, key)

    def side_column(self, name: str) -> Any:
        """Return a column such as `system`, unless it is blank or the config has a use for it."""
        data = self._data
        columns = (column for column in self.values if plain_name(column) == name)
        value = self.values.get(next(columns, name))
        if _is_blank(value):
            return None
        in_use = [data.prompt_column, data.answer_column or "", data.completion_column]
        in_use += PLACEHOLDER.findall(data.template or "")
        return None if name in map(plain_name, in_use) else value

    def chat_options(self) -> dict[str, Any]:
        """Return the options of the chat template: the config's, then the row's and its tools."""
        row_options = self._unpadded(parse_json(self.side_column("chat_template_kwargs"))) or {}
        if not isinstance(row_options, dict) or _RESERVED_OPTIONS & row_options.keys():
            raise self.fault(
                "chat_template_kwargs must be an object of the template's own options, such as "
                '{"enable_thinking": false}.'
            )
        options = self._data.chat_template_kwargs | row_options
        tools = parse_json(self.values.get("tools") or self.values.get("functions"))
        if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
            options["tools"] = self._unpadded(tools)
        elif tools and self.side_column("tools") is not None:
            self.notices.add("the column tools is not a list of objects, so no tool is shown.")
        return options

    def number(self, column: str, default: float) -> float:
        """Return a column as a finite number, or `default` if it is absent or empty."""
        value: Any = self.values.get(column)
        if value in (None, ""):
            return default
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise self.fault(
                f"{column} is {value!r}. It must be a number, with a point for decimals."
            )
        return number

    def content(self, column: str, key: str) -> Content:
        """Return a column as text or as messages. `key` is the config key that names it."""
        value = number_as_text(self._get(column, key))
        return value if isinstance(value, str) else self._messages(value, column)

    def _is_verl_without(self, column: str | None) -> bool:
        """Whether the row is in verl's schema, and lacks a column that a recipe names."""
        is_verl = "data_source" in self.values and isinstance(self.values.get("reward_model"), dict)
        return is_verl and (column is None or column.partition(".")[0] not in self.values)

    def _unpadded(self, value: Any) -> Any:
        return without_nulls(value) if self._is_padded else value

    def _get(self, column: str, key: str) -> Any:
        """Return a column that must be filled. `a.b` reaches into a column that holds an object."""
        path = [column] if column in self.values else column.split(".")
        value: Any = self.values
        for name in path:
            if not isinstance(value, dict) or name not in value:
                raise self.fault(
                    f"there is no column {column}.{suggest(column, self.values)} "
                    f"Set {key} to one of: {', '.join(self.values)}."
                )
            value = value[name]
        if _is_blank(value):
            raise self.fault(
                f"there is nothing in the column {column}. Fill it in, or remove the row."
            )
        return value

    def _messages(self, value: Any, column: str) -> Messages:
        if isinstance(value, dict) and ("role" in value or "from" in value):
            value = [value]
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise self.fault(
                f"{column} must be text, or a list of {{role, content}} or {{from, value}} "
                "messages."
            )
        messages = []
        for number, raw in enumerate(self._unpadded(value), 1):
            try:
                messages.append(normalize_message(raw))
            except MessageError as error:
                raise self.fault(f"message {number} of {column} {error}") from None
        return messages

    def _before_last_reply(self, messages: Messages) -> Messages:
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not prompt:
            raise self.fault("the conversation has nothing before its reply.")
        return prompt


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if getattr(value, "ndim", 0):
        return False  # an array would be compared item by item
    return value in (None, []) or value != value  # NaN is how pandas spells an empty cell
