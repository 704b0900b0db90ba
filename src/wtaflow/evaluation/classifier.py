"""The small Fashion-MNIST classifier whose hidden layer is the embedded feature space."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.codecs.codecs import to_signed
from wtaflow.runtime.randomness import generate_permutation, use_seed

CLASSIFIER_IMAGE_SIZE = 28
FEATURE_DIMENSION = 128
BATCH_SIZE = 128


class Classifier(nn.Module):
    """A network of two convolutions for 28 × 28 grey images, with a hidden layer of 128 features."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * (CLASSIFIER_IMAGE_SIZE // 4) ** 2, FEATURE_DIMENSION),
            nn.ReLU(),
        )
        self.head = nn.Linear(FEATURE_DIMENSION, num_classes)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the hidden layer [N, 128] for uint8 images [N, 1, 28, 28]."""
        # A CPU pools much faster with the channels last.
        return self.body(to_signed(images).to(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [N, classes] for uint8 images [N, 1, 28, 28]."""
        return self.head(self.extract_features(images))


def fit_classifier(images: Tensor, labels: Tensor, epochs: int, seed: int = 0) -> Classifier:
    """Train a new classifier on uint8 images [N, 1, 28, 28] and labels [N], and return it in eval mode."""
    with use_seed(seed):
        classifier = Classifier()
    batches = [
        batch
        for epoch in range(epochs)
        for batch in torch.from_numpy(generate_permutation(seed, epoch, len(images))).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW(classifier.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=len(batches))
    for batch in batches:
        F.cross_entropy(classifier(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return classifier.eval()
