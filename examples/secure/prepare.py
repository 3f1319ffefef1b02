"""Makes four sites: their data, their keys, and their files with each other's public keys."""

import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
SITES = ["north", "south", "east", "west"]
SITE_FILE = """name = "{name}"
key = "site.key"

[datasets.points]
train = "train.npz"
test = "test.npz"
"""

rng, keys = np.random.default_rng(0), {}
for name in SITES:
    (folder := HERE / name).mkdir(exist_ok=True)
    for split, rows in {"train": 400, "test": 100}.items():
        x = rng.normal(size=(rows, 8)).astype(np.float32)
        np.savez(folder / split, x=x, y=x[:, :3].argmax(1))
    (folder / "site.toml").write_text(SITE_FILE.format(name=name))
    command = [sys.executable, "-m", "fedq", "key", folder / "site.toml"]
    keys[name] = subprocess.check_output(command, text=True).strip()
for name in SITES:
    with (HERE / name / "site.toml").open("a") as file:
        file.write("\n[secure_aggregation]\nmin_sites = 3\n\n[secure_aggregation.peers]\n")
        file.writelines(f'{peer} = "{key}"\n' for peer, key in keys.items() if peer != name)
