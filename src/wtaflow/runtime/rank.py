"""This process's rank, without importing PyTorch."""

import os


def is_main_process() -> bool:
    """Return whether this process has rank 0, and so prints messages."""
    return os.environ.get("RANK", "0") == "0"
