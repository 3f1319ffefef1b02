"""Draw float32 images of shape (3, 224, 224), with a bright square where the label is 1.0."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
for split, count in {"train": 16, "test": 4}.items():
    x = rng.normal(size=(count, 3, 224, 224)).astype(np.float32)
    y = (np.arange(count) % 2).astype(np.float32)
    x[y == 1, :, 48:176, 48:176] += 2
    np.savez(Path(__file__).parent / f"{split}.npz", x=x, y=y)
