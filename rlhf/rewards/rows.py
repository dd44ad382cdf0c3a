"""Refuse, before any model loads, the rows that a built-in reward cannot judge."""

import logging
from dataclasses import dataclass, field

from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

_MOST_SHOWN = 5


@dataclass
class RowCheck:
    """Collects what one term of the reward finds in this rank's share of the rows.

    Attributes:
        has_other_scores: Whether another term or an environment pays too. Only then may a row
            hold nothing for this term, as in a mixture of maths and code.
        on_failure: `reward.on_failure`. With "skip", a row that cannot be judged gets no score.
    """

    world: World
    has_other_scores: bool
    on_failure: str
    _num_judged: int = 0
    _num_faults: int = 0
    _examples: list[str] = field(default_factory=list)

    def add(self, prompt: Prompt, fault: str | None) -> None:
        """Count a row, with the reason why it cannot be judged, if there is one."""
        if fault is None:
            self._num_judged += 1
            return
        self._num_faults += 1
        if len(self._examples) < _MOST_SHOWN:
            row = f"The row of {prompt.source} with the prompt {prompt.text[:120]!r}"
            self._examples.append(f"\n  {row}: {fault}.")

    def add_inapplicable(self, prompt: Prompt, fault: str) -> None:
        """Count a row that holds nothing to judge a response by."""
        if not self.has_other_scores:
            self.add(prompt, fault)

    def conclude(self, name: str, advice: str) -> None:
        """Raise a `UserError` that names the first faulty rows. Every rank must call this."""
        by_rank = self.world.gather((self._num_judged, self._num_faults, self._examples))
        num_judged = sum(judged for judged, _, _ in by_rank)
        num_faults = sum(faults for _, faults, _ in by_rank)
        examples = [example for _, _, examples in by_rank for example in examples]
        shown = "".join(examples[:_MOST_SHOWN])
        if not num_judged:
            raise UserError(f"{name} can judge no row.{shown}\n{advice}.")
        if not num_faults:
            return
        finding = f"{name} cannot judge {num_faults} of {num_judged + num_faults} rows.{shown}"
        if self.on_failure != "skip":
            raise UserError(
                f"{finding}\nMend or remove them, or leave them unscored with "
                "reward.on_failure=skip."
            )
        logger.warning("%s\nWith reward.on_failure=skip, it gives them no score.", finding)
