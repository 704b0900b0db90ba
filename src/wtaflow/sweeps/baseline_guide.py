"""The guide of a baseline, which must not benefit from the post-training of the model's guide."""

from pathlib import Path

from wtaflow.checkpoints.loading import ModelSource, find_pretrained_directory
from wtaflow.checkpoints.run_directory import RunDirectory
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError
from wtaflow.sampling.guidance import Guide
from wtaflow.sampling.protocols import resolve_guide
from wtaflow.training.job import drop_untrained_codes
from wtaflow.wrappers.wrapped import WrappedBackbone


def load_baseline_guide(
    guide: ModelSource, resolved: Guide, pretrained_guide: ModelSource | None
) -> tuple[Guide, ModelSource | None]:
    """Return the baseline's guide and its source, or `resolved` and None if the baseline shares that.

    Args:
        guide: The user's `guide` argument.
        resolved: That guide, loaded.
        pretrained_guide: The baseline's guide, if the user named one.

    Raises:
        WtaflowError: If `guide` is post-trained, and the model that it started from is unknown.
    """
    if pretrained_guide is None and isinstance(resolved, FlowModel):
        pretrained_guide = find_pretrained_directory(guide)
        if pretrained_guide is None and has_post_trained_backbone(resolved):
            pretrained_guide = _find_pretrained_guide(resolved)
    if pretrained_guide is None:
        return resolved, None
    module = (
        resolved
        if isinstance(resolved, FlowModel) and isinstance(resolved.backbone, WrappedBackbone)
        else None
    )
    return resolve_guide(pretrained_guide, module), pretrained_guide


def has_post_trained_backbone(guide: FlowModel) -> bool:
    """Return whether post-training changed the guide's output without a code."""
    is_frozen = isinstance(guide.backbone, WrappedBackbone) and guide.backbone.config.trains == "codes"
    return not is_frozen and drop_untrained_codes(guide).code_dim > 0


def _find_pretrained_guide(guide: FlowModel) -> Path:
    """Return the pretrained model of the run whose checkpoint `guide` was loaded from."""
    source, directory = guide.source_directory, None
    if source is not None and source.parent == (run := RunDirectory(source.parent.parent)).checkpoints:
        directory = find_pretrained_directory(run.path)
    if directory is None:
        raise WtaflowError(
            "guide is post-trained, and the model that it started from is unknown. Pass the guide's run "
            "directory as guide, or set pretrained_guide to the model that should guide the baseline."
        )
    return directory
