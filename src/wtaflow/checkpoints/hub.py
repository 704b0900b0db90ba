"""`push`: upload a model directory to the Hugging Face Hub."""

from pathlib import Path
from tempfile import TemporaryDirectory

from wtaflow.checkpoints.bundling import Bundle
from wtaflow.core.codec_files import BUNDLE_DIRECTORY
from wtaflow.errors import require
from wtaflow.storage.hub_files import convert_hub_errors

CARD = "README.md"
LORA_FILE = "pytorch_lora_weights.safetensors"


def push(folder: str | Path, repository: str, *, public: bool = False) -> str:
    """Upload a model directory or an adapter to the Hugging Face Hub, in one commit.

    The upload has the config, weights and card, and any local guide and codec, such as a VAE. Local paths are
    removed from the uploaded configs. No other file is uploaded, and `folder` is not changed.

    Args:
        folder: The directory of a model or an adapter.
        repository: The Hub id to upload to, such as "me/my-adapter". It is created if it does not exist.
        public: Allow the upload to be public: create a public repository, or upload to an existing public
            one. An existing repository keeps its visibility.

    Returns:
        The repository's address.

    Raises:
        WtaflowError: If `folder` holds no model, its local guide or codec is missing, the repository is
            public and `public` is False, or the upload fails.

    Example:
        >>> address = wtaflow.push("runs/photos/adapter", "me/my-adapter")
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi  # Slow to import.

    folder = Path(folder).expanduser()
    with TemporaryDirectory() as temporary_directory:
        bundle = Bundle(Path(temporary_directory))
        bundle.add_model(folder)
        files = bundle.files | {
            name: folder / name for name in (CARD, LORA_FILE) if (folder / name).is_file()
        }
        with convert_hub_errors(f"{folder} cannot be pushed to {repository}"):
            api = HfApi()
            address = api.create_repo(repository, private=not public, exist_ok=True)
            info = api.model_info(address.repo_id)
            require(
                public or info.private,
                "the repository is public. Pass --public (public=True) to publish the model, or name a "
                "private repository.",
            )
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            # `load` downloads the whole directory, so an earlier push's codec must not stay in it.
            deletions = [
                CommitOperationDelete(file.rfilename)
                for file in info.siblings or ()
                if file.rfilename.startswith(f"{BUNDLE_DIRECTORY}/") and file.rfilename not in files
            ]
            api.create_commit(address.repo_id, [*additions, *deletions], commit_message="Upload with wtaflow")
    return str(address)
