"""Save scikit-learn's handwritten digits for two clients, without their labels."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

HERE = Path(__file__).parent

pixels, y = load_digits(return_X_y=True)
x = (pixels / 16).astype(np.float32)
np.savez(HERE / "north.npz", x=x[y < 5])
np.savez(HERE / "south.npz", x=x[y >= 5])
