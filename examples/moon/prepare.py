"""Save scikit-learn's handwritten digits, unevenly divided between two clients."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

HERE = Path(__file__).parent

pixels, y = load_digits(return_X_y=True)
x = (pixels / 16).astype(np.float32)
place = np.arange(len(y)) % 10
is_northern = (y < 5) == (place < 7)  # Most of the north's digits are low, and the south's high.
splits = {
    "north": (place < 8) & is_northern,
    "south": (place < 8) & ~is_northern,
    "validation": place == 8,
    "test": place == 9,
}
for name, rows in splits.items():
    np.savez(HERE / f"{name}.npz", x=x[rows], y=y[rows])
