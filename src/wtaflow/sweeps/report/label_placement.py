"""Greedy label placement, for every plot size at once.

As on a zoomable map, each label gets the minimum plot size at which it covers nothing. The box that it
reserves extends to its anchor, so boxes that are disjoint at one size stay disjoint at every larger size.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.path import Path
from matplotlib.transforms import Bbox

from wtaflow.sweeps.report.marks import LABEL_FONT_SIZE, LABEL_OFFSET, Axis, Label, Position

PLOT_SIZES = ((280, 180), (480, 330), (700, 360), (1400, 720), (2800, 1440))
"""The plot areas of a phone, a figure's panel, a desktop and two zoom levels."""
CHARACTER_WIDTH = 0.52 * LABEL_FONT_SIZE
"""An upper bound for the mean character width of a point's label, in a wide font such as DejaVu Sans."""
LINE_HEIGHT = 1.3 * LABEL_FONT_SIZE


def place_labels(
    labels: Sequence[Label],
    axes: tuple[Axis, Axis],
    obstacles: Sequence[Sequence[Position]],
    paths: Sequence[Sequence[Position]],
) -> list[Label]:
    """Return the labels that fit at some size, with their `direction` and `min_plot_size` set.

    Args:
        labels: In order of priority, each with its preferred direction.
        axes: The x and y axes.
        obstacles: The lower left and upper right corner of each point and error bar.
        paths: Polylines that must not cross a label's text.
    """
    placed: list[Label] = []
    pending = list(labels)
    for plot_size in PLOT_SIZES:
        if not pending:
            break
        occupied = [*_to_pixels(obstacles, axes, plot_size)]
        occupied += [_get_box(label, _to_pixels(label.position, axes, plot_size)) for label in placed]
        pixel_paths = [Path(_to_pixels(path, axes, plot_size)) for path in paths]
        for label in list(pending):
            anchor = _to_pixels(label.position, axes, plot_size)
            x_sign, y_sign = label.direction
            for direction in ((x_sign, y_sign), (-x_sign, y_sign), (x_sign, -y_sign), (-x_sign, -y_sign)):
                candidate = replace(label, direction=direction, min_plot_size=plot_size)
                box = _get_box(candidate, anchor)
                if _is_free(box, plot_size, np.array(occupied), pixel_paths):
                    occupied.append(box)
                    placed.append(candidate)
                    pending.remove(label)
                    break
    return placed


def _to_pixels(positions: Sequence, axes: tuple[Axis, Axis], plot_size: tuple[int, int]) -> np.ndarray:
    """Convert data coordinates [..., 2] to pixels from the plot area's lower left corner."""
    pixels = np.array(positions, dtype=float)
    for index, axis in enumerate(axes):
        scale = np.log10 if axis.is_log else np.asarray
        pixels[..., index] = np.interp(scale(pixels[..., index]), scale(axis.limits), (0, plot_size[index]))
    return pixels


def _get_box(label: Label, anchor: np.ndarray) -> np.ndarray:
    """Return the lower left and upper right corner [2, 2] of the box that the label reserves."""
    size = np.array([CHARACTER_WIDTH * len(label.text), LINE_HEIGHT]) + LABEL_OFFSET
    return np.sort([anchor, anchor + size * label.direction], axis=0)


def _is_free(box: np.ndarray, plot_size: tuple[int, int], occupied: np.ndarray, paths: list[Path]) -> bool:
    is_inside = (box[0] >= 0).all() and (box[1] <= plot_size).all()
    # The comparisons are strict, because the label's own point and error bars lie on the box's edges.
    has_overlap = ((occupied[:, 0] < box[1]) & (box[0] < occupied[:, 1])).all(axis=1).any()
    interior = Bbox(box).padded(-LABEL_OFFSET / 2)
    return is_inside and not has_overlap and not any(path.intersects_bbox(interior, False) for path in paths)
