"""Matching the user's class names to a model's labels, so that no class is ever renumbered silently."""

import re
import unicodedata
from collections.abc import Sequence

from wtaflow.core.model import FlowModel
from wtaflow.data.images import ImageDataset
from wtaflow.errors import WtaflowError, require

NUMBERED_NAME = re.compile(r"(?:(?:class|label)[\W_]*)?(\d+)(?:[\W_]+(.*))?", re.IGNORECASE)
"""Matches 3, 03, class_3 and 3_dress."""
MAX_LISTED_NAMES = 10
IMAGENET_FIRST_NAME = "tench"
IMAGENET_FIRST_ID = "n01440764"


class ClassIndex:
    """Finds a model's label from a name, whatever its case and punctuation, or from a number."""

    def __init__(self, model: FlowModel) -> None:
        self.count = model.backbone.num_classes
        self.names = model.class_names or ()
        self._label_by_name = {name: label for label, name in enumerate(self.names)}
        self._labels_by_key: dict[str, set[int]] = {}
        for label, name in enumerate(self.names):
            for spelling in (name, *name.split("/")):  # No directory can be named "T-shirt/top".
                self._labels_by_key.setdefault(_normalize_name(spelling), set()).add(label)

    def find_label(self, name: str) -> int | None:
        """Return the label that a name or number stands for, or None if it is unknown or contradictory."""
        label = self.find_label_unchecked(name)
        return None if label is None or self._is_contradictory(name, label) else label

    def find_label_unchecked(self, name: str) -> int | None:
        """Return the label as `find` does, even if the words in a name such as 3_cat contradict it."""
        if (label := self._find_by_name(name)) is not None:
            return label
        if (numbered := NUMBERED_NAME.fullmatch(name.strip())) is None:
            return None
        # In "4_dress" the name takes precedence, since the user may number from 1.
        if numbered[2] and (label := self._find_by_name(numbered[2])) is not None:
            return label
        # A model whose classes are named 1, 2 and 3 has no class 0.
        names_are_numbers = any(known.isdecimal() for known in self.names)
        if names_are_numbers:
            return self._find_by_name(str(int(numbered[1])))
        return int(numbered[1]) if int(numbered[1]) < self.count else None

    def can_match_by_order(self, names: Sequence[str]) -> bool:
        """Return whether these are all the model's classes in order, under names that it does not know.

        That is SiT's own rule for a model without names. ImageNet's ids also match ImageNet's names.
        """
        if len(names) != self.count or any(self.find_label(name) is not None for name in names):
            return False
        is_imagenet = self.find_label(IMAGENET_FIRST_NAME) == 0 and names[0].lower() == IMAGENET_FIRST_ID
        return is_imagenet or not self.names

    def describe_classes(self) -> str:
        """Return the model's classes as a phrase for a message."""
        numbers = f"the numbers 0 to {self.count - 1}"
        return f"{_format_names(self.names)}, or {numbers}" if self.names else numbers

    def _is_contradictory(self, name: str, label: int) -> bool:
        """3_cat contradicts the class Dress, but 9_boots shares a word with Ankle boot."""
        numbered = NUMBERED_NAME.fullmatch(name.strip())
        if not (self.names and numbered and numbered[2]):
            return False
        if label in (self._find_by_name(name), self._find_by_name(numbered[2])):
            return False
        given, known = _extract_stems(numbered[2]), _extract_stems(self.names[label])
        return bool(given and known) and not given & known

    def _find_by_name(self, name: str) -> int | None:
        matches = self._labels_by_key.get(_normalize_name(name), ())
        return self._label_by_name.get(name, next(iter(matches)) if len(matches) == 1 else None)


def resolve_labels(classes: Sequence[str | int], model: FlowModel) -> list[int]:
    """Return the model's labels for classes given by name or number. An int is used as the label.

    Raises:
        WtaflowError: If the model has no such class.
    """
    index = ClassIndex(model)
    labels = []
    for name in [classes] if isinstance(classes, str) else classes:
        label = index.find_label(name) if isinstance(name, str) else name
        if label is None or not 0 <= label < index.count:
            raise WtaflowError(
                f"The model has no class {name!r}. Its classes are {index.describe_classes()}."
            )
        labels.append(label)
    return labels


def should_drop_classes(model: FlowModel, images: ImageDataset) -> bool:
    """Return whether training on these images replaces the model's classes by one, as they have none."""
    return images.labels is None and model.backbone.num_classes > 1


def match_classes(
    images: ImageDataset, model: FlowModel, other_fix: str = "give the images without classes"
) -> list[int]:
    """Return the model's label for each dataset class, and log the mapping unless the names are equal.

    Args:
        images: A labelled dataset.
        model: The model to match.
        other_fix: The remedy that an error message suggests, besides renaming the classes.

    Raises:
        WtaflowError: If a class is unknown to the model, contradicts its number, or shares a label.
    """
    index = ClassIndex(model)
    if index.can_match_by_order(images.class_names):
        _log_mapping(images, range(index.count), index)
        return list(range(index.count))
    label_by_name = {name: index.find_label(name) for name in images.class_names}
    unknown = [name for name, label in label_by_name.items() if label is None]
    for name in unknown:
        if (label := index.find_label_unchecked(name)) is not None:
            raise WtaflowError(
                f"'{name}' in {images.name} has the number of the model's class '{index.names[label]}', "
                f"and another name. Name it after the class that it holds, or {other_fix}."
            )
    require(
        not unknown,
        f"The model has no class for {_format_names(unknown)} in {images.name}. Name them after its classes "
        f"({index.describe_classes()}), or {other_fix}.",
    )
    name_by_label: dict[int | None, str] = {}
    for name, label in label_by_name.items():
        first = name_by_label.setdefault(label, name)
        require(
            first == name, f"'{first}' and '{name}' in {images.name} both mean class {label}. Merge them."
        )
    labels = [label for label in label_by_name.values() if label is not None]
    _log_mapping(images, labels, index)
    return labels


def _log_mapping(images: ImageDataset, labels: Sequence[int], index: ClassIndex) -> None:
    pairs = [
        f"'{name}' is '{index.names[label]}'" if index.names else f"'{name}' is class {label}"
        for name, label in zip(images.class_names, labels, strict=True)
        if name != (index.names[label] if index.names else str(label))
    ]
    if pairs:
        omitted_count = len(pairs) - MAX_LISTED_NAMES
        more = f", and so on for {omitted_count} more" if omitted_count > 0 else ""
        images.log_once(f"Classes of {images.name}: {', '.join(pairs[:MAX_LISTED_NAMES])}{more}.")


def _extract_stems(name: str) -> set[str]:
    """Return the words and slash-separated parts of `name`, without plural endings or numbers."""
    spellings = map(_normalize_name, (*re.split(r"[\W_]+", name), *name.split("/")))
    return {word[:2] + word[2:].rstrip("es") for word in spellings if word and not word.isdecimal()}


def _normalize_name(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(letter for letter in folded if unicodedata.category(letter)[0] not in "PZ")


def _format_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(f"'{name}'" for name in names[:MAX_LISTED_NAMES]) + more
