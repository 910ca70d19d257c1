"""Examples cut from the two photographs that scikit-learn ships: a dahlia, and a tower of the Summer Palace."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

SIZE = (224, 224)


def as_input(picture: Image.Image) -> np.ndarray:
    """The middle square of a picture, as a batch of one."""
    return np.asarray(ImageOps.fit(picture, SIZE), dtype=np.float32)[None] / 255


def photograph(name: str) -> Image.Image:
    return Image.fromarray(load_sample_image(name))


def crops(count: int = 16, seed: int = 0) -> Iterator[dict[str, np.ndarray]]:
    """Random squares from each photograph in turn."""
    rng = np.random.default_rng(seed)
    pictures = [photograph("flower.jpg"), photograph("china.jpg")]
    for index in range(count):
        picture = pictures[index % 2]
        side = int(rng.integers(SIZE[0], picture.height))
        left, top = (int(rng.integers(length - side)) for length in picture.size)
        yield {"image": as_input(picture.crop((left, top, left + side, top + side)))}


def two_crops() -> Iterator[dict[str, np.ndarray]]:
    """Enough where nothing is calibrated."""
    return crops(2)
