"""A pipeline on the meta device, built from its configuration files without reading any weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from wtaflow.errors import import_extra
from wtaflow.wrappers.diffusers import pipelines


def load_meta_pipeline(source: pipelines.PipelineSource, dtype: torch.dtype) -> Any:
    """Return the pipeline at a directory or Hub id on the meta device. A loaded one is returned unchanged.

    Raises:
        WtaflowError: If `source` has no pipeline configuration.
    """
    if not isinstance(source, str | Path):
        return source
    pipeline_class = import_extra("diffusers", "adapters").DiffusionPipeline
    components: dict[str, nn.Module | None] = {}
    with pipelines.resolve_pipeline_source(source) as (location, revision):
        for name, entry in pipeline_class.load_config(location, revision=revision).items():
            library, class_name = entry if isinstance(entry, list) else ("", "")
            if library in ("diffusers", "transformers"):
                # diffusers maps a removed class, such as CLIPFeatureExtractor, to its successor.
                cls: Any = getattr(import_extra(library, "adapters"), class_name, object)
                if issubclass(cls, nn.Module):
                    components[name] = _load_meta_component(cls, location, revision, name, dtype)
            elif library:  # Such as a safety checker, which training never runs.
                components[name] = None
    return pipelines.load_pipeline(source, dtype, **components)


def build_meta_network(cls: Any, config: Any, dtype: torch.dtype) -> Any:
    """Return a diffusers model of class `cls` with `dtype` weights on the meta device."""
    with torch.device("meta"):
        return nn.Module.to(cls.from_config(config), dtype)  # diffusers' own `to` would warn.


def _load_meta_component(cls: Any, location: str, revision: str | None, name: str, dtype: torch.dtype) -> Any:
    if not hasattr(cls, "config_class"):
        return build_meta_network(cls, cls.load_config(location, subfolder=name, revision=revision), dtype)
    config = cls.config_class.from_pretrained(location, subfolder=name, revision=revision)
    with torch.device("meta"):
        return cls(config).to(dtype)
