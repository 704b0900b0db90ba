"""Draw the README's image from a finished demo. Usage: draw_before_after.py runs/demo"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from wtaflow.sweeps.rows import PRETRAINED, read_rows
from wtaflow.sweeps.verdict import DISTILLED, POST_TRAINED, Findings

IMAGE_PATH = Path(__file__).parents[1] / "docs/images/before-after.png"
TITLES = {PRETRAINED: "Before", POST_TRAINED: "After competition", DISTILLED: "After distillation"}
ROW_COUNT = 4
CELL_SIZE = 30


def main(directory: Path) -> None:
    rows = {row.preview_id: row for row in read_rows(directory / "sweep.csv")}
    verdict = Findings.read_json(directory).verdicts[0]
    figure = Figure(figsize=(12, 2), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        result = verdict.results[name]
        grid = Image.open(rows[result.preview_id].get_preview_path(directory))
        axes.imshow(
            grid.crop((0, 0, grid.width, ROW_COUNT * CELL_SIZE - 2)), cmap="gray", interpolation="nearest"
        )
        axes.set_title(f"{title}, {verdict.calls} calls: FD {result.score:.1f}")
        axes.axis("off")
    figure.savefig(IMAGE_PATH, dpi=130)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
