"""The environment in which the policy calls Python functions until it answers without a call."""

import json
import re
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from rlhf.envs.protocol import Feedback
from rlhf.errors import UserError, first_line
from rlhf.utils.threads import awaited, in_background

MOST_CALLS = 8  # in one turn
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_BARE = re.compile(
    r"""\s*(?:<\|python_tag\|>)?\s*(\{(?=.*"name")(?=.*"(?:parameters|arguments)").*\})\s*""",
    re.DOTALL,
)


def describe_tools(tools: dict[str, Callable[..., Any]]) -> list[dict[str, Any]]:
    """As chat templates take them."""
    try:
        return [get_json_schema(tool) for tool in tools.values()]
    except Exception as error:  # its errors have no common base
        raise UserError(
            f"env.tools: {first_line(error)}. A tool needs type hints, and a docstring with an `Args:` section."
        ) from error


@dataclass
class ToolUse:
    """Reads calls as JSON with a `name`, between `<tool_call>` tags (Qwen, Hermes) or as the whole reply (Llama 3)."""

    tools: dict[str, Callable[..., Any]]
    seconds: float
    calls: int = 0
    errors: int = 0

    def reset(self, row: dict[str, Any], seed: int) -> None:
        """The row's prompt is the task."""

    def step(self, reply: str) -> Feedback:
        reply = reply.rpartition("</think>")[2]
        bare = _BARE.fullmatch(reply)
        calls = _TAGGED.findall(reply) or ([bare[1]] if bare else [])
        running = [in_background(lambda call=call: self._run(call)) for call in calls[:MOST_CALLS]]  # type: ignore[misc]
        wait(running, self.seconds)
        results = []
        for outcome in running:
            error = (
                outcome.exception()
                if outcome.done()
                else TimeoutError(f"no result in {self.seconds:g} seconds")
            )
            results.append(outcome.result() if error is None else f"Error: {first_line(error)}")
            self.errors += error is not None
        if len(calls) > MOST_CALLS:
            results.append(f"Error: only the first {MOST_CALLS} calls of a turn are run.")
        self.calls += len(running)
        messages = [
            {"role": "tool", "content": result.encode(errors="replace").decode()}
            for result in results
        ]
        return Feedback(
            messages, done=not calls, metrics={"tool_calls": self.calls, "tool_errors": self.errors}
        )

    def _run(self, text: str) -> str:
        try:
            call = json.loads(text)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(
                'a call is JSON of the form {"name": ..., "arguments": {...}}'
            ) from None
        if str(name) not in self.tools:
            raise ValueError(f"there is no such tool. The tools are: {', '.join(self.tools)}")
        result = awaited(
            self.tools[name](**(json.loads(arguments) if isinstance(arguments, str) else arguments))
        )
        return (
            result
            if isinstance(result, str)
            else json.dumps(result, ensure_ascii=False, default=str)
        )
