"""Naming and fetching files that are on disk or on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wtaflow.errors import WtaflowError, get_first_line, import_extra, require

HUB_PREFIX = "hf://"
"""Starts the address of one file on the Hugging Face Hub: hf://owner/repository[@revision]/path."""


def resolve_local_source(source: str) -> str:
    """Return a codec's name or path in its stored form, in which a local path is absolute."""
    is_local = source != "pixels" and Path(source).exists()
    return str(Path(source).resolve()) if is_local else source


def fetch_file(source: str, revision: str | None = None) -> Path:
    """Return the path of a local file, or download an hf:// file at `revision`, by default the latest.

    The Hub's client reuses an unchanged cached file, and returns the cached one if the Hub is unreachable.

    Raises:
        WtaflowError: If there is no such file, or it cannot be downloaded.
    """
    if not source.startswith(HUB_PREFIX):
        require(Path(source).is_file(), f"There is no file at {source}.")
        return Path(source)
    from huggingface_hub import hf_hub_download  # Slow to import.

    parts = source.removeprefix(HUB_PREFIX).split("/", 2)
    require(len(parts) == 3, f"{source} must have the form {HUB_PREFIX}owner/repository/path.")
    repository, revision = split_revision("/".join(parts[:2]), revision)
    with convert_hub_errors(f"{parts[2]} cannot be fetched from {repository} on the Hub"):
        return Path(hf_hub_download(repository, parts[2], revision=revision))


def download_directory(repository: str, name: str, revision: str) -> None:
    """Download a repository's directory to the Hub client's cache, or raise `WtaflowError`."""
    from huggingface_hub import snapshot_download  # Slow to import.

    with convert_hub_errors(f"{name} cannot be fetched from {repository} on the Hub"):
        snapshot_download(repository, revision=revision, allow_patterns=f"{name}/*")


def load_diffusers_model(class_name: str, address: str) -> Any:
    """Load one of diffusers' own model classes, with every weight.

    Args:
        class_name: A name in `diffusers`, such as "AutoencoderKL".
        address: A local directory, a Hub id, or hf://owner/repository[@revision]/subdirectory.

    Raises:
        WtaflowError: If it cannot be loaded, or a weight is missing.
    """
    model_class = getattr(import_extra("diffusers", "vae"), class_name)
    source = address
    subdirectory = revision = None
    if address.startswith(HUB_PREFIX):
        hub_id, _, subdirectory = address.removeprefix(HUB_PREFIX).rpartition("/")
        source, revision = split_revision(hub_id)
    message = f"The {class_name} at {address} cannot be loaded"
    try:
        model, loading_info = model_class.from_pretrained(
            source, subfolder=subdirectory or None, revision=revision, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise WtaflowError(f"{message}: {get_first_line(error)}") from error
    missing = sorted(loading_info["missing_keys"])  # diffusers would leave them random.
    require(not missing, f"{message}: its weights lack {', '.join(missing[:3])}.")
    return model


@contextmanager
def convert_hub_errors(message: str) -> Iterator[None]:
    """Raise a failure of the Hub's client as a `WtaflowError` that starts with `message`."""
    try:
        yield
    except Exception as error:  # The Hub's errors and its HTTP library's share no other base.
        raise WtaflowError(f"{message}: {get_first_line(error)}") from error


def is_hub_id(source: object) -> bool:
    """Return whether `source` is text of the form owner/repository or owner/repository@revision."""
    return isinstance(source, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", source))


def split_revision(hub_id: str, revision: str | None = None) -> tuple[str, str | None]:
    """Return the repository of owner/repository[@revision], and that revision or else `revision`.

    Raises:
        WtaflowError: If the two revisions differ.
    """
    repository, _, suffix = hub_id.partition("@")
    require(
        not (suffix and revision) or suffix == revision,
        f"{hub_id} names the revision {suffix!r}, which conflicts with revision={revision!r}.",
    )
    return repository, suffix or revision
