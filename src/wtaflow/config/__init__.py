"""Every setting, declared once for both the Python API and the command line.

Nothing here imports PyTorch, so that `wtaflow --help` answers at once.
"""

from wtaflow.config.base import Settings, validate_count, validate_value
from wtaflow.config.comparison import ComparisonConfig
from wtaflow.config.models import Architecture, ImportConfig
from wtaflow.config.runtime import Precision, RuntimeConfig, TrainingRuntimeConfig
from wtaflow.config.sampling import (
    GridConfig,
    SamplingConfig,
    SignatureConfig,
    SolverConfig,
    SolverName,
    TeacherConfig,
)
from wtaflow.config.training import AdapterConfig, Recipe, SelectionConfig, SelectionName

__all__ = [
    "AdapterConfig",
    "Architecture",
    "ComparisonConfig",
    "GridConfig",
    "ImportConfig",
    "Precision",
    "Recipe",
    "RuntimeConfig",
    "SamplingConfig",
    "SelectionConfig",
    "SelectionName",
    "Settings",
    "SignatureConfig",
    "SolverConfig",
    "SolverName",
    "TeacherConfig",
    "TrainingRuntimeConfig",
    "validate_count",
    "validate_value",
]
