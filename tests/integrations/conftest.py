import pytest
from mock_hub import start_hub  # noqa: F401


@pytest.fixture(autouse=True)
def minimal_health_check(monkeypatch):
    """Use as few examples as for a full-size network. Evaluating 64 takes longer than training a tiny one."""
    monkeypatch.setattr("wtaflow.training.divergence.MAX_CHECK_MACS", 0)
