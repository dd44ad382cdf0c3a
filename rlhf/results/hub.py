"""Upload an export to the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi

from rlhf.errors import RunError, UserError, first_line


def check_can_push(repo: str) -> None:
    """Create the repository, as a private one, unless it exists. This tries the user's login."""
    try:
        HfApi().create_repo(repo, private=True, exist_ok=True)
    except Exception as error:  # the client's errors have no common base
        raise UserError(
            f"Cannot push to {repo}: {first_line(error)}\nName it as USER/NAME, and run "
            "`hf auth login` with a token that may write."
        ) from error


def push_folder(folder: Path, repo: str, step: int) -> str:
    """Upload the folder in one commit, and return the commit's address."""
    try:
        commit = HfApi().upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message=f"Upload step {step}",
            # Weights of an earlier push in another form would be loaded in place of these.
            delete_patterns=["model*.safetensors*", "adapter_*"],
        )
    except Exception as error:  # the client's errors have no common base
        raise RunError(
            f"The upload to {repo} failed: {first_line(error)}\nThe export is whole. Send it with "
            f"`hf upload {repo} {folder}`."
        ) from error
    return str(commit.commit_url)
