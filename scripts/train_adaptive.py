"""Trains the two adaptive networks of configs/adaptive-cost.yaml on scikit-learn's 8x8 digits.

Vesper does not depend on these libraries, so run this in a separate environment:

    pip install torch onnxscript onnxruntime scikit-learn
    python scripts/train_adaptive.py configs/adaptive
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from export_fixtures import strip_metadata
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

HIDDEN_WIDTH = 32
BLOCK_COUNT = 4
STEP_COUNT = 3000
BATCH_SIZE = 128
TRAINING_SIZE = 1400
POINT_COUNT = 50
EXECUTION_RATE = 0.4  # the target fraction of images on which a gate executes its block
EXIT_MARGIN = 3.0  # of the top logit over the next


def build_block() -> nn.Module:
    return nn.Sequential(
        nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
    )


class AdaptiveNetwork(nn.Module):
    def __init__(self, head_width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(64, HIDDEN_WIDTH), nn.ReLU())
        self.blocks = nn.ModuleList(build_block() for _ in range(BLOCK_COUNT))
        self.gates = nn.ModuleList(nn.Linear(HIDDEN_WIDTH, head_width) for _ in range(BLOCK_COUNT))
        self.head = nn.Linear(HIDDEN_WIDTH, 10)


class SkippingNetwork(AdaptiveNetwork):
    """As SkipNet: each gate sees the features so far, and runs or skips one residual block."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, x):
        x = self.stem(x)
        for gate, residual in zip(self.gates, self.blocks, strict=True):
            x = torch.where(gate(x) > 0, x + residual(x), x)
        return self.head(x)

    def compute_loss(self, x, labels):
        x = self.stem(x)
        rate_penalty = 0
        for gate, residual in zip(self.gates, self.blocks, strict=True):
            soft = torch.sigmoid(gate(x) + torch.logit(torch.rand(len(x), 1), 1e-6))
            mask = (soft > 0.5).float() + soft - soft.detach()  # the straight-through estimator
            x = x + mask * residual(x)
            rate_penalty = rate_penalty + (mask.mean() - EXECUTION_RATE) ** 2
        return cross_entropy(self.head(x), labels) + rate_penalty


class EarlyExitNetwork(AdaptiveNetwork):
    """A classifier before each block ends the run if its top logit leads by a margin."""

    def __init__(self) -> None:
        super().__init__(10)

    def forward(self, x):
        return self.forward_from_stage(self.stem(x), 0)

    def forward_from_stage(self, x, stage):
        if stage == BLOCK_COUNT:
            return self.head(x)
        logits = self.gates[stage](x)
        top = logits.topk(2).values
        return torch.cond(
            top[0, 0] - top[0, 1] > EXIT_MARGIN,
            lambda _, logits: logits.clone(),
            lambda x, _: self.forward_from_stage(x + self.blocks[stage](x), stage + 1),
            (x, logits),
        )

    def compute_loss(self, x, labels):
        x = self.stem(x)
        total = 0
        for classifier, residual in zip(self.gates, self.blocks, strict=True):
            total = total + cross_entropy(classifier(x), labels)
            x = x + residual(x)
        return (total + cross_entropy(self.head(x), labels)) / (BLOCK_COUNT + 1)


def train_model(model: AdaptiveNetwork, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-3)
    for _ in range(STEP_COUNT):
        batch = torch.randint(len(images), (BATCH_SIZE,))
        optimiser.zero_grad()
        model.compute_loss(images[batch], labels[batch]).backward()
        optimiser.step()


def sample_digits(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return rows of a label and an image, sampled from a Gaussian that is fitted to each class."""
    rows = []
    for label in np.arange(POINT_COUNT) % 10:
        class_images = images[labels == label]
        image = (
            class_images.mean(axis=0)
            + rng.normal(size=len(class_images))
            @ (class_images - class_images.mean(axis=0))
            / len(class_images) ** 0.5
        )
        rows.append([label, *np.round(16 * image.clip(0, 1)) / 16])
    return np.abs(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the adaptive example networks.")
    parser.add_argument("output_directory", type=Path)
    directory = parser.parse_args().output_directory
    directory.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    digits = load_digits()
    order = rng.permutation(len(digits.data))
    images = (digits.data[order] / 16).astype(np.float32)
    labels = digits.target[order]
    np.savetxt(
        directory / "digits.csv",
        sample_digits(images[TRAINING_SIZE:], labels[TRAINING_SIZE:], rng),
        "%g",
        ",",
    )
    x = torch.from_numpy(images)
    y = torch.from_numpy(labels)
    for name, network_class in ("skipping", SkippingNetwork), ("early-exit", EarlyExitNetwork):
        torch.manual_seed(0)
        train_model(model := network_class(), x[:TRAINING_SIZE], y[:TRAINING_SIZE])
        path = directory / f"{name}.onnx"
        torch.onnx.export(model.eval(), (x[:1],), path, external_data=False, verbose=False)
        strip_metadata(path)
        exported = onnxruntime.InferenceSession(path)
        scores = [exported.run(None, {"x": image[None]})[0] for image in images[TRAINING_SIZE:]]
        accuracy = np.mean(np.argmax(scores, -1).ravel() == labels[TRAINING_SIZE:])
        print(f"{name}: {accuracy:.1%} held out")


if __name__ == "__main__":
    main()
