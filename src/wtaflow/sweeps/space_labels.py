"""The labels of feature spaces in outputs. An encoder's absolute path is reduced to its directory's name."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

DISTANCE_PREFIX = "fd_"


def label_space(space: str) -> str:
    """Return "local:NAME" for the space "/path/to/NAME", and likewise for each part of "a+b"."""
    parts = space.split("+")
    return "+".join(f"local:{Path(part).name}" if Path(part).is_absolute() else part for part in parts)


def label_columns(names: Iterable[str]) -> list[str]:
    """Return the column names with the space of each "fd_SPACE" labelled. Equal labels are numbered."""
    labels: list[str] = []
    counts = Counter[str]()
    for name in names:
        label = name
        if name.startswith(DISTANCE_PREFIX):
            label = DISTANCE_PREFIX + label_space(name.removeprefix(DISTANCE_PREFIX))
        counts[label] += 1
        labels.append(f"{label}#{counts[label]}" if label != name and counts[label] > 1 else label)
    return labels
