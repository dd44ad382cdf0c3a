"""Where the recipe and algorithm files are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel carries both folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent
CONFIGS_FOLDER = _ROOT / "configs"
RECIPES_FOLDER = _ROOT / "recipes"


def recipe_files() -> dict[str, Path]:
    """Return our recipes and those in the folders of RLHF_RECIPES, which hide ours, by name."""
    listed = os.environ.get("RLHF_RECIPES", "").split(os.pathsep)
    folders = [Path(folder).expanduser() for folder in listed if folder]
    return yaml_files(RECIPES_FOLDER, *folders)


def algorithm_files() -> dict[str, Path]:
    """Return our algorithms' files by name."""
    return yaml_files(CONFIGS_FOLDER / "algorithm")


def yaml_files(*folders: Path) -> dict[str, Path]:
    files = {}
    for folder in folders:
        # Of two files with one stem, that which ends in .yaml comes last, and wins.
        for path in sorted(folder.glob("*"), key=lambda path: (path.suffix == ".yaml", path)):
            if is_yaml_path(path.name):
                files[path.stem] = path
    return files


def is_ours(path: Path) -> bool:
    """Whether a config file comes with the package."""
    return path.is_relative_to(RECIPES_FOLDER) or path.is_relative_to(CONFIGS_FOLDER)


def is_yaml_path(name: str) -> bool:
    """Whether a recipe or an algorithm is named by its file."""
    return name.lower().endswith((".yaml", ".yml"))
