"""Makes up four tables in the form of the UCI Heart Disease files, and some new patients."""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
# Patients, the share that is ill, the mean age, and the share of missing cells.
HOSPITALS = {
    "cleveland": (303, 0.46, 54, 0.0),
    "hungarian": (294, 0.36, 48, 0.01),
    "switzerland": (123, 0.93, 55, 0.09),
    "va": (200, 0.75, 59, 0.04),
}


def patients(rng: np.random.Generator, rows: int, share_ill: float, age: float) -> np.ndarray:
    ill = rng.random(rows) < share_ill

    def around(healthy: float, change: float, spread: float) -> np.ndarray:
        return rng.normal(healthy + change * ill, spread).round()

    def chance(healthy: float, change: float) -> np.ndarray:
        return rng.random(rows) < healthy + change * ill

    pain = np.where(chance(0.25, 0.5), 4, rng.integers(1, 4, rows))
    return np.column_stack([
        around(age - 2, 4, 8), chance(0.65, 0.25), pain, around(130, 4, 18), around(235, 10, 55),
        chance(0.12, 0.06), rng.integers(0, 3, rows), around(148, -20, 23), chance(0.14, 0.45),
        around(4, 9, 9).clip(min=0) / 10, rng.integers(1, 4, rows), rng.integers(0, 4, rows),
        rng.choice([3, 6, 7], rows), ill * rng.integers(1, 5, rows),
    ])  # fmt: skip


rng = np.random.default_rng(0)
for name, (rows, share_ill, age, share_missing) in HOSPITALS.items():
    if (path := HERE / name / f"processed.{name}.data").exists():
        continue  # It may be the real one.
    cells = np.char.mod(
        "%.1f" if name == "cleveland" else "%g", patients(rng, rows, share_ill, age)
    )
    odds = np.array([0, 0, 0, *[share_missing] * 7, *[0.7 if share_missing else 0.01] * 3, 0])
    cells[rng.random(cells.shape) < odds] = "?"
    np.savetxt(path, cells, "%s", ",")
header = ",".join(COLUMNS.split()[:-1])
np.savetxt(
    HERE / "new.csv", patients(rng, 5, 0.5, 55)[:, :-1], "%g", ",", header=header, comments=""
)
