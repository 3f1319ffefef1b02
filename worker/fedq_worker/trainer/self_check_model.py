"""The self-check's model, alone in its file because a recipe hashes all that its file imports."""

from torch import nn

INPUT_SHAPE = (3, 16, 16)
CLASSES = 10


def build(dropout: float) -> nn.Module:
    """Smooth, so that devices agree closely. The long, thin product needs cuBLAS's workspace."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(32 * 16 * 16, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, CLASSES)),
    )
