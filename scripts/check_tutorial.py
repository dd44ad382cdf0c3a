"""Run the tutorial and its notebook as they are written, from a wheel in a new environment.

Usage: python -m scripts.check_tutorial [page] [notebook]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
_CODE_BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def install(folder: Path) -> dict[str, str]:
    """Install the wheel into a new environment, and return the variables that activate it."""
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=ROOT, check=True)
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / "bin"
    packages = [str(next(folder.glob("*.whl"))), "transformers[serving]", "nbclient", "ipykernel"]
    options = ["--quiet", "--no-compile", f"--constraint={ROOT / 'constraints.txt'}"]
    subprocess.run([programs / "pip", "install", *options, *packages], check=True)

    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = f"{programs}{os.pathsep}{variables['PATH']}"
    variables["WANDB_MODE"] = "disabled"
    return variables


def run_page(folder: Path, variables: dict[str, str]) -> None:
    """Save each code block that has a title as that file, and run the shell blocks in order."""
    commands = []
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    for language, title, code in _CODE_BLOCK.findall(page):
        if title:
            (folder / title).write_text(code, "utf-8")
        elif language == "sh":
            commands.append(code)
    script = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + "".join(commands)
    subprocess.run(["bash", "-exc", script], cwd=folder, env=variables, check=True)


def run_notebook(folder: Path, variables: dict[str, str]) -> None:
    """Run every cell, and print what the cells printed."""
    notebook = folder / "tutorial.ipynb"
    notebook.write_bytes((ROOT / "docs" / notebook.name).read_bytes())
    command = ["jupyter", "execute", "--inplace", "--timeout=3600", notebook.name]
    subprocess.run(command, cwd=folder, env=variables, check=True)
    for cell in json.loads(notebook.read_bytes())["cells"]:
        for output in cell.get("outputs", []):
            print("".join(output.get("text", [])), end="")


def main() -> None:
    """Run the parts that the command line names, or both."""
    parts = {"page": run_page, "notebook": run_notebook}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="page|notebook")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"{min(unknown)} is neither page nor notebook")
    with tempfile.TemporaryDirectory() as temporary:
        variables = install(Path(temporary))
        for name in names:
            folder = Path(temporary, name)
            folder.mkdir()
            parts[name](folder, variables)


if __name__ == "__main__":
    main()
