"""A model that is measured under a name, and its points in a sweep's grid."""

from dataclasses import dataclass, fields
from itertools import product

from wtaflow.config import GridConfig, SamplingConfig, SolverConfig
from wtaflow.core.model import FlowModel
from wtaflow.evaluation.model_evaluator import ModelEvaluator
from wtaflow.sampling.guidance import Guide
from wtaflow.sweeps.sample_commands import ModelSources


def can_be_guided(model: FlowModel, guide: Guide) -> bool:
    """Return whether guidance changes the model's samples. CFG requires a null label or null conditions."""
    has_null_label = model.backbone.null_label is not None and model.backbone.num_classes > 1
    return guide != "cfg" or has_null_label or bool(model.backbone.null_conditions)


@dataclass(frozen=True)
class NamedModel:
    """A model to measure, with the name that its rows record and the sources that its commands name."""

    name: str
    measured: ModelEvaluator
    sources: ModelSources

    def list_points(self, grid: GridConfig, steps: int) -> list[SamplingConfig]:
        """Return the grid's points at `steps`, with γ varying fastest. Without codes, λ is always 0."""
        has_codes = self.measured.model.code_dim > 0
        shared = {field.name: getattr(grid, field.name) for field in fields(SolverConfig)}
        shared["guide_shares_code"] &= has_codes
        return [
            SamplingConfig(**shared, steps=steps, code_scale=code_scale, guidance=guidance)
            for code_scale, guidance in product(grid.code_scales if has_codes else (0.0,), grid.guidances)
        ]
