"""The workload without torch, which Flower's processes then need not import."""

import numpy as np
from trial_link import FOLDER

Weights = dict[str, np.ndarray]


def load_first() -> Weights:
    return dict(np.load(FOLDER / "first.npz"))


def first_names() -> list[str]:
    return np.load(FOLDER / "first.npz").files


def plus_one(array: np.ndarray) -> np.ndarray:
    return np.asarray(array + 1)  # A sum without axes would be a scalar.


def save_final(weights: Weights) -> None:
    np.savez(FOLDER / "draft.npz", **weights)
    (FOLDER / "draft.npz").rename(FOLDER / "final.npz")
