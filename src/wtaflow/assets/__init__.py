"""Where the embedded Fashion-MNIST models and images are. `wtaflow rebuild-assets` makes them."""

from pathlib import Path

DIRECTORY = Path(__file__).parent
MODELS = {"demo": DIRECTORY / "generator", "demo-guide": DIRECTORY / "guide"}
IMAGES = {"demo": DIRECTORY / "train.npz", "demo-reference": DIRECTORY / "reference.npz"}
CLASSIFIER = DIRECTORY / "classifier.safetensors"
