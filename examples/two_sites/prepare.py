"""Give two sites a share each of the Wisconsin diagnostic breast cancer data.

It is by Wolberg, Street and Mangasarian, and comes with scikit-learn. The south saves its tables
with semicolons and its columns in another order, as real sites do.
"""

import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer

HERE = Path(__file__).parent

data = load_breast_cancer()
columns = [*data.feature_names, "diagnosis"]
records = [
    dict(zip(columns, [*values, data.target_names[label]], strict=True))
    for values, label in zip(data.data.tolist(), data.target, strict=True)
]
for site, own, order, separator in [
    ("north", records[0::2], columns, ","),
    ("south", records[1::2], columns[::-1], ";"),
]:
    splits = {"test": own[::5], "train": [each for row, each in enumerate(own) if row % 5]}
    for split, rows in splits.items():
        with (HERE / site / f"{split}.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, order, delimiter=separator)
            table.writeheader()
            table.writerows(rows)
