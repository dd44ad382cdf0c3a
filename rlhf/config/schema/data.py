"""The options of the data."""

from dataclasses import dataclass
from typing import Any

from rlhf.config.schema.option import Tag, option

# The `data.path` of a run whose environment draws each task from its seed.
NO_ROWS = "builtin:none"


@dataclass(frozen=True)
class DataConfig:
    """Where the rows come from, which columns are read, and how a prompt is formatted."""

    path: str = option(
        "",
        "The training data: a hub id, a file, a folder of splits, or `builtin:NAME`. An `env.name` "
        "that draws its own tasks needs none.",
        tags=Tag.INCIDENTAL | Tag.PATH,
    )
    subset: str | None = option(
        None, "The configuration name of a hub data set, such as `main`.", tags=Tag.PUBLIC
    )
    split: str | None = option(None, "The split to train on. Null means `train`.", tags=Tag.PUBLIC)
    mixture: dict[str, Any] = option(
        {},
        "Several named sources to train on, in place of `data.path`. Each has a `path`, a "
        "`weight` and any `data` keys of its own.",
        tags=Tag.SHARED,
    )
    shuffle: bool = option(
        True, "If true, each pass over the rows has a new order. If false, they come as stored."
    )
    eval_split: str | None = option(
        None,
        "The split to evaluate on. Null takes the validation split. Without one, training holds "
        "prompts out, and `rlhf evaluate` takes the test split.",
        tags=Tag.EVALUATION | Tag.PUBLIC | Tag.SHARED,
    )
    eval_sets: dict[str, Any] = option(
        {},
        "Further named evaluation sets. Each is a path, or a `path` with any `data` keys of its "
        "own.",
        tags=Tag.EVALUATION | Tag.SHARED,
    )
    eval_path: str | None = option(
        None,
        "The evaluation data. Null takes a split of `data.path`, or else holds out some training "
        "rows.",
        tags=Tag.EVALUATION | Tag.PATH | Tag.SHARED,
    )
    hold_out: str = option(
        "auto",
        "With `prompts`, no evaluated prompt is trained on, and training leaves the test split "
        "alone. With `rows`, evaluation may share prompts with training, and takes the test split "
        "if there is no validation split. `auto` is `prompts`, or what a stored run began with.",
        choices=("auto", "prompts", "rows"),
        tags=Tag.SHARED,
    )
    encoding: str | None = option(
        None, "The encoding of text files, such as `cp1250`. Null reads Unicode and Windows-1252."
    )
    strict: bool = option(
        True,
        "If true, a row that cannot be used as it is written stops the run, such as one whose "
        "thought the chat template drops. If false, the run warns and uses what is left.",
    )
    prompt_column: str = option(
        "prompt",
        "The column that holds the prompt, as text or as a list of chat messages.",
        tags=Tag.RECORDED | Tag.PUBLIC,
    )
    answer_column: str | None = option(
        None,
        "The column that the reward receives as `answer`. A number arrives as text.",
        tags=Tag.PUBLIC,
    )
    completion_column: str = option(
        "completion", "The column that holds the text which SFT learns to write.", tags=Tag.PUBLIC
    )
    chosen_column: str = option(
        "chosen",
        "The column that holds a pair's preferred response, or its whole preferred conversation.",
        tags=Tag.PUBLIC,
    )
    rejected_column: str = option(
        "rejected",
        "The column that holds a pair's rejected response, or its whole rejected conversation.",
        tags=Tag.PUBLIC,
    )
    image_column: str | None = option(
        "image",
        "The column that holds a row's image, or a list of them. `image` also finds `images`. "
        "Null reads no such column.",
        tags=Tag.PUBLIC,
    )
    template: str | None = option(
        None,
        "Text to put around each prompt, in which `{prompt}` marks the prompt's place.",
        tags=Tag.RECORDED,
    )
    system_prompt: str | None = option(
        None, "A system message to put before each prompt that has none.", tags=Tag.RECORDED
    )
    chat: bool | None = option(
        None,
        "Whether the chat template is applied to prompts. Null applies it when the tokenizer has "
        "one.",
        tags=Tag.RECORDED,
    )
    chat_template: str | None = option(
        None,
        "A Jinja file, or Jinja text, to use and export in place of the model's chat template.",
        tags=Tag.SHARED,
    )
    chat_template_kwargs: dict[str, Any] = option(
        {}, "Keyword arguments of the chat template, such as `enable_thinking`.", tags=Tag.RECORDED
    )
    max_prompt_tokens: int | None = option(
        None,
        "Prompts with more tokens than this are dropped. With null, one that leaves the response "
        "no room in the model's context follows `data.strict`.",
        least=1,
        tags=Tag.SHARED,
        read_by=("rl", "sampling"),
    )
