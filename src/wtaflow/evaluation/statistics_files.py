"""Published `.npz` files of a reference's mean and covariance: ADM's, and those of FD_r6's six spaces."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wtaflow.data.array_files import list_array_names, open_npz, read_small_array

RELEASED_STATISTICS = {
    "guided_diffusion_stats.npz": "r6-inception",
    "convnext_in256_t224_stats.npz": "r6-convnext",
    "vit_large_patch14_dinov2_lvd142m_in256_t256_stats.npz": "r6-dinov2",
    "vit_large_patch16_224_mae_in256_t224_stats.npz": "r6-mae",
    "vit_so400m_patch16_siglip_256_v2_webli_in256_t224_stats.npz": "r6-siglip",
    "vit_large_patch14_clip_224_openai_in256_t256_stats.npz": "r6-clip",
}
UNNAMED_SPACE = ""
"""The key for a statistics file that does not identify its feature space."""

Statistics = tuple[np.ndarray, np.ndarray]
"""A mean [D] and a covariance [D, D]."""


@dataclass(frozen=True)
class StatisticsFile:
    """The statistics of one feature space, by the encoder's output, and whether the file also has images."""

    space: str
    outputs: dict[str, Statistics]
    has_images: bool


def read_statistics(path: Path) -> StatisticsFile | None:
    """Return the statistics in an `.npz`, or None if it has none.

    Raises:
        WtaflowError: If the file is damaged.
    """
    with open_npz(path) as archive:
        arrays = list_array_names(archive)
        keys = {
            "features": ("mu", "sigma") if "mu" in arrays else ("ref_mu", "ref_sigma"),
            "spatial": ("mu_s", "sigma_s"),
        }
        outputs = {
            output: (read_small_array(archive, mu), read_small_array(archive, sigma))
            for output, (mu, sigma) in keys.items()
            if {mu, sigma} <= arrays
        }
        has_images = "arr_0" in arrays
    if "features" not in outputs:
        return None
    is_adm = "spatial" in outputs or has_images
    space = RELEASED_STATISTICS.get(path.name, "inception" if is_adm else UNNAMED_SPACE)
    return StatisticsFile(space, outputs, has_images)
