"""Upload an export to the Hugging Face hub. Only files that an earlier push wrote are replaced."""

import glob
import json
import logging
import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import HfApi

from rlhf.errors import RunError, UserError, first_line
from rlhf.models.export.exporter import CARD
from rlhf.results.stored import RECORD

logger = logging.getLogger(__name__)

# At the top of a repository, these are a model, which would clash with ours.
_MODEL_FILE = re.compile(
    r"(adapter_)?config\.json"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
# A record that lists no files comes with a model and these.
_UNLISTED_FILE = re.compile(
    r"README\.md|chat_template\.jinja|tokenizer\.json"
    r"|(generation|quantization|tokenizer|\w*processor)_config\.json"
)


def check_can_push(repo: str) -> None:
    """Create the repository, as a private one, unless it exists. This tries the user's login."""
    try:
        HfApi().create_repo(repo, private=True, exist_ok=True)
        _, others = _files_in(repo)
    except Exception as error:  # the client's errors have no common base
        raise UserError(
            f"Cannot push to {repo}: {first_line(error)}\nName it as USER/NAME, and run "
            "`hf auth login` with a token that may write."
        ) from error
    _refuse_clash(repo, others, files=())


def push_folder(folder: Path, files: list[str], repo: str, step: int) -> str:
    """Upload the folder's `files` in one commit, and return the commit's address."""
    try:
        ours, others = _files_in(repo)
        if CARD in others:
            logger.info("%s keeps its own %s. The export's is in %s.", repo, CARD, folder)
            files = [file for file in files if file != CARD]
        _refuse_clash(repo, others, files)
        record = json.loads((folder / RECORD).read_bytes()) | {"files": files}
        (folder / RECORD).write_text(json.dumps(record, indent=1), "utf-8")
        commit = HfApi().upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message=f"Upload step {step}",
            allow_patterns=[glob.escape(file) for file in files],
            # Weights of an earlier push in another form would be loaded in place of these.
            delete_patterns=[glob.escape(file) for file in sorted(ours - set(files))],
        )
    except RunError:
        raise
    except Exception as error:  # the client's errors have no common base
        raise RunError(
            f"The upload to {repo} failed: {first_line(error)}\nThe export is whole. Send it with "
            f"`hf upload {repo} {folder}`."
        ) from error
    return str(commit.commit_url)


def _files_in(repo: str) -> tuple[set[str], set[str]]:
    """Return the files that our last push wrote, and all the others."""
    api = HfApi()
    present = set(api.list_repo_files(repo))
    if RECORD not in present:
        return set(), present
    record = json.loads(Path(api.hf_hub_download(repo, RECORD)).read_bytes())
    if "files" in record:
        ours = present & set(record["files"])
    else:
        ours = {f for f in present if _MODEL_FILE.fullmatch(f) or _UNLISTED_FILE.fullmatch(f)}
    ours.add(RECORD)
    return ours, present - ours


def _refuse_clash(repo: str, others: set[str], files: Collection[str]) -> None:
    if clashing := [file for file in others if file in files or _MODEL_FILE.fullmatch(file)]:
        raise UserError(
            f"{repo} holds {min(clashing)}, which rlhf did not push. Push to another repository, "
            "or delete that file there."
        )
