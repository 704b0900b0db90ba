"""Loading a guide, whose wrapped network may differ from that of the model that it guides."""

from torch import nn

from wtaflow.checkpoints.loading import ModelSource
from wtaflow.core.model import FlowModel
from wtaflow.errors import WtaflowError
from wtaflow.sampling.guidance import SELF_GUIDES, Guide
from wtaflow.sampling.protocols import resolve_guide


def load_guide(
    guide: ModelSource, module: nn.Module | str | None, guide_module: nn.Module | str | None
) -> Guide:
    """Return the guide, loaded around `guide_module` or, if that is None, around the model's `module`.

    Raises:
        WtaflowError: If the guide cannot be loaded, or `guide_module` is given without a stored guide.
    """
    if guide_module is not None:
        # A guide that is stored with its model has already been loaded around the model's module.
        source = guide.source_directory if isinstance(guide, FlowModel) else guide
        if source is None or source in SELF_GUIDES:
            raise WtaflowError("guide_module requires guide to be the directory of a wrapped model or run.")
        return resolve_guide(source, guide_module)
    try:
        return resolve_guide(guide, module)
    except WtaflowError as error:
        if module is None:
            raise
        raise WtaflowError(
            f"{error} If the guide's network differs from the model's, set --guide-module (guide_module=)."
        ) from error
