"""Raw tables as hospitals keep them, and the same rows prepared by scikit-learn."""

import csv
import json

import numpy as np
import openpyxl
from sklearn.preprocessing import OneHotEncoder

from support.jobs import Job
from support.sites import Site, SiteJob

COLUMNS = ["patient", "age", "ward", "dose", "stage"]
WARDS = ["east", "süd", "west"]
CLASSES = {"well": ["0"], "ill": ["1", "2"]}
KEYS = {
    "label": "stage",
    "classes": CLASSES,
    "id": "patient",
    "categorical": ["ward"],
    "missing": "mean",
    "normalize": "standard",
}
LINEAR = {"factory": "torch.nn:Linear", "args": {"in_features": 5, "out_features": 2}}


def patients(rows, seed=0):
    """Every seventh has no dose."""
    rng = np.random.default_rng(seed)
    return [
        {
            "patient": f"p{seed}-{row}",
            "age": (age := int(rng.integers(20, 60)) + 10 * seed),
            "ward": WARDS[row % 3],
            "dose": None if row % 7 == 3 else round(rng.normal(3), 2),
            "stage": int(rng.integers(1, 3)) * int(age + rng.normal(0, 5) > 45),
        }
        for row in range(rows)
    ]


def save(path, rows, *, header=True, encoding="utf-8", gap=""):
    lines = [list(rows[0])] * header + [list(row.values()) for row in rows]
    if path.suffix == ".jsonl":
        text = (json.dumps({k: v for k, v in r.items() if v is not None}) for r in rows)
        path.write_text("\n".join(text), encoding)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Notes on the study"])
        sheet = book.create_sheet("patients")
        for line in [["Ward survey"], [], *lines]:
            sheet.append(line)
        book.save(path)
    else:
        with path.open("w", newline="", encoding=encoding) as file:
            csv.writer(file).writerows([gap if c is None else c for c in line] for line in lines)
    return path


def column(rows, name):
    return np.array([row[name] for row in rows], float)


def by_hand(rows, training):
    def scaled(name):
        known = column(training, name)
        return np.nan_to_num((column(rows, name) - np.nanmean(known)) / np.nanstd(known))

    wards = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    wards.fit([[row["ward"]] for row in training])
    x = np.column_stack(
        [scaled("age"), wards.transform([[r["ward"]] for r in rows]), scaled("dose")]
    )
    return x.astype(np.float32), (column(rows, "stage") > 0).astype(np.int64)


def table_job(folder, tables, keys=KEYS, **more):
    job = Job(folder, [], model=LINEAR, **more)
    files = [save(folder / f"{number}.csv", rows).name for number, rows in enumerate(tables)]
    job.tables["data"] |= {"train": files} | keys
    return job.change()


def hospital(folder, name, rows, **keys):
    site = Site(folder, name, policy={"allow": ["torch.nn:Linear"]})
    save(site.folder / "train.csv", rows)
    return site.change(datasets={"pets": {"train": "train.csv"} | keys})


def site_job(folder, sites, **tables):
    return SiteJob(folder / "job", sites, model=LINEAR, **tables)
