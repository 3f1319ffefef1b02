"""Draw bright discs among squares on noise, with a mask of the discs for each picture."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

HERE = Path(__file__).parent
SIZE = 32

random = np.random.default_rng(0)
for holder, count in {"north": 48, "south": 32, "test": 16}.items():
    for folder in ("images", "masks"):
        (HERE / holder / folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image = Image.fromarray(random.integers(0, 120, (SIZE, SIZE, 3), np.uint8))
        mask = Image.new("L", image.size)
        square, disc = ([x, y, x + 11, y + 11] for x, y in random.integers(0, SIZE - 12, (2, 2)))
        ImageDraw.Draw(image).rectangle(square, fill=(90, 200, 90))
        ImageDraw.Draw(image).ellipse(disc, fill=(200, 120, 90))
        ImageDraw.Draw(mask).ellipse(disc, fill=255)
        image.save(HERE / holder / "images" / f"{number}.jpg", quality=95)
        mask.save(HERE / holder / "masks" / f"{number}.png")
