import pytest
from mock_hub import start_hub  # noqa: F401


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty offline Hub cache. Returns a function that creates a repository's snapshot in it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def create_snapshot(repository):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        commit = "0" * 40
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        return root / "snapshots" / commit

    return create_snapshot
