"""Complete the config of `rlhf.fit`, once the ranks are joined and the run's folder is known."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rlhf.builders.settle import settle_training
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.trained import open_policy
from rlhf.provided.arguments import Provided
from rlhf.provided.dataset import read_splits
from rlhf.provided.lora import lora_targets
from rlhf.provided.model import store_model, store_tokenizer
from rlhf.utils import files, plugins


@contextmanager
def settled(provided: Provided, config: Config, world: World) -> Iterator[Config]:
    """Yield the config that trains on the provided objects. Every rank must call this."""
    objects = dict(provided.objects)
    config = settle_training(config, world)
    with ExitStack() as resources:
        with world.propagate_errors():
            for name in objects.keys() & {"dataset", "stream"}:
                objects[name] = read_splits(objects[name], config)
        if config.run.dry:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        else:
            folder = Path(str(config.run.dir)).absolute()

        had_base = (folder / "base").exists()
        changes = world.on_main(lambda: _store_objects(provided, config, folder))
        if world.is_main and not had_base and changes.get("model.name") == str(folder / "base"):
            written = [file.name for file in (folder / "base").iterdir()]
            resources.callback(_discard_unused_copy, folder, written)
        changes["run.callbacks"] = [*config.run.callbacks, *provided.callbacks]
        config = with_changes(config, changes)
        if provided.peft_config is not None:
            with world.propagate_errors():
                targets = lora_targets(provided.peft_config, open_policy(config.model, None))
            config = with_changes(config, {"model.lora.targets": targets})
        with plugins.provided(objects):
            yield config


def _store_objects(provided: Provided, config: Config, folder: Path) -> dict[str, object]:
    """Return the names that take the place of `python:model` and `python:tokenizer`."""
    options = config.model
    changes: dict[str, object] = {}
    if "model" in provided.objects:
        if options.name != "python:model":
            raise UserError("Give the model as an argument or as model.name, not both.")
        has_tokenizer = options.tokenizer is not None
        changes["model.name"] = store_model(
            provided.objects["model"], has_tokenizer, folder, options.trust_remote_code
        )
    if "tokenizer" in provided.objects:
        changes["model.tokenizer"] = store_tokenizer(provided.objects["tokenizer"], folder)
    return changes


def _discard_unused_copy(folder: Path, written: list[str]) -> None:
    """A run that was refused before it began must not leave a whole model behind."""
    if not (folder / "config.yaml").exists():
        files.remove(folder / "base", written)
