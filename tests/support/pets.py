"""torchvision's ImageFolders, each of which numbers the classes that it happens to have."""

from pathlib import Path

from PIL import Image
from torchvision.datasets import ImageFolder


def folder_of(root, names, **options):
    for name in names.split():
        (place := Path(root, names, name)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 1), len(name)).save(place / "a.png")
    return ImageFolder(Path(root, names), **options)


def splits(root, train, test=None):
    made = {"train": [folder_of(root, names) for names in train]}
    return made | ({"test": folder_of(root, test)} if test else {})


def model():
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(6, 3))
