"""The prompts to train on, and the order in which they are drawn."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlhf.config.schema import DataConfig
from rlhf.config.schema.option import section
from rlhf.core.policy import Policy
from rlhf.data.given import GIVEN_ROWS, whole_splits
from rlhf.data.prompts import Prompt, PromptSet
from rlhf.data.splits import load_sources, without_trained_prompts
from rlhf.errors import UserError
from rlhf.utils.seeding import derive_seed


@dataclass(frozen=True)
class PromptGroup:
    """One draw of a prompt. All the responses to it form a group."""

    prompts: "Prompts"
    index: int  # of the prompt among those
    group: int  # the number that its episodes carry
    seed: int  # each response's random stream is derived from it
    prompt: Prompt = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", self.prompts.rows[self.index])


class Draws(list[PromptGroup]):
    """A batch, which knows the draws that come after it in the data's order."""

    following: Callable[[], Iterator[PromptGroup]]


@dataclass(eq=False)
class Prompts:
    """Rows of data, checked and tokenized for one policy. Make them with `Prompts.load`.

    Attributes:
        rows: The prompts. Each has its `text`, its `tokens` and its `columns`.
        options: The `data` section that they were read by.
        held_out: The prompts to evaluate on, by the name of their set. The main set has none.
        steps: The length of the run that draws them, which a reward is told.
    """

    rows: PromptSet
    options: DataConfig
    held_out: dict[str, "Prompts"] = field(default_factory=dict)
    steps: int = 0

    @classmethod
    def load(
        cls, data: Any, policy: Policy, *, evaluate: bool = False, **options: Any
    ) -> "Prompts":
        """Read and check every row. Every rank must call this.

        Args:
            data: A file, a folder, a hub id or `builtin:NAME`; or a list of rows, a
                `datasets.Dataset`, a DataFrame, or a mapping from split names to these.
            policy: The policy whose tokenizer and chat template are applied.
            evaluate: Whether to read the validation split too, or else hold some prompts out. A
                `Trainer` evaluates on those. An `eval_path` or `eval_sets` implies it.
            **options: Other keys of the `data` section, such as `prompt_column`.

        Returns:
            The training prompts.

        Example:
            ```python
            prompts = rlhf.Prompts.load("sums.csv", policy, prompt_column="question")
            ```
        """
        files = policy.files
        if chat_keys := sorted(options.keys() & {"chat", "chat_template", "chat_template_kwargs"}):
            raise UserError(
                f"{chat_keys[0]} also decides where a response ends, so give it to Policy.load."
            )
        is_named = isinstance(data, str | Path)
        with policy.world.propagate_errors():
            given = {} if is_named else {GIVEN_ROWS: whole_splits(data)}
            config = section(DataConfig, files.data, **options)
            config = replace(config, path=str(data) if is_named else GIVEN_ROWS)
            evaluate = evaluate or bool(config.eval_path or config.eval_sets)
            training, evaluation = load_sources(config, evaluate, True, False, given)
            evaluation = without_trained_prompts(evaluation, training, config)

            context = files.source.context
            limit = config.max_prompt_tokens or (context and context - 1)
            encode = files.prompt_encoder("rl", limit, "Raise max_prompt_tokens, or shorten them.")
            held_out = {
                name: cls(encode(sources, f"{name or 'evaluation'} prompts"), config)
                for name, sources in evaluation.items()
            }
            prompts = cls(encode(training, "training prompts"), config, held_out)
            if files.images is not None and policy.loader.images is None:
                raise UserError("The rows have images. Load the policy with images=True.")
        return prompts

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int, steps: int, seed: int = 0) -> Iterator[list[PromptGroup]]:
        """Go through the prompts in a shuffled order, again and again.

        Args:
            size: The prompts in a batch, over all ranks. Every rank gets the whole batch.
            steps: The number of batches.
            seed: Decides the order, and the responses that `collect` samples.

        Yields:
            A batch for `collect`.
        """
        self.steps = steps
        for step in range(steps):
            yield self.draw(step * size, size, seed)

    def draw(
        self, position: int, size: int, seed: int, is_wanted: Callable[[int], bool] | None = None
    ) -> list[PromptGroup]:
        """Return the next `size` prompts from `position` in the order, whose index `is_wanted`."""

        def from_place(start: int) -> Iterator[PromptGroup]:
            for place in itertools.count(start):
                index = self.rows.index_at(place, seed)
                if is_wanted is None or is_wanted(index):
                    # A prompt may be drawn twice, so its group's number is the place of the draw.
                    yield PromptGroup(self, index, place, derive_seed(seed, "sample", place))

        batch = Draws(itertools.islice(from_place(position), size))
        batch.following = lambda: from_place(batch[-1].group + 1)
        return batch
