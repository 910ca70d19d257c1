"""A folder of images as examples for a model with one input."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from coldchain.config.schema import Images
from coldchain.core.errors import ColdchainError
from coldchain.core.records import TensorSpec
from coldchain.store.arrays import Array, Arrays

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"}
MODES: dict[int | str, str] = {3: "RGB", 1: "L", 4: "RGBA"}  # the likeliest first


def read(folder: Path, options: Images, inputs: dict[str, TensorSpec]) -> Iterator[tuple[str, Arrays]]:
    if len(inputs) != 1:
        raise ColdchainError(
            f"Images can feed one input, and the model has {len(inputs)}. Use .npz files or a function."
        )
    ((name, spec),) = inputs.items()
    layout = _layout(name, spec)
    sizes = dict(zip(layout, spec.shape or (), strict=True))
    for values in (options.mean, options.std):
        if len(values) not in (1, sizes.get("C", 1)):
            raise ColdchainError(f"{values} does not fit the channels of {name!r}. Give one value, or one per channel.")
    files = [file for file in sorted(folder.rglob("*")) if file.suffix.lower() in SUFFIXES and file.name[0] != "."]
    if not files:
        raise ColdchainError(f"There are no images in {folder}. Point `examples` at images, .npz files or .npy files.")
    rows = batch if isinstance(batch := sizes.get("N"), int) else 1
    for first in range(0, len(files), rows):
        group = [_pixels(files[(first + row) % len(files)], sizes, options) for row in range(rows)]
        if len({pixels.shape for pixels in group}) > 1:
            raise ColdchainError(
                f"The images in {folder} differ in size, so they make no batch of {rows}. Resize them."
            )
        stack = np.stack(group)
        if not spec.dtype.startswith(("int", "uint")):  # integer inputs take the pixels as they are
            stack = ((stack * options.scale - options.mean) / options.std).astype(np.float32)
        absent = tuple(index for index, axis in enumerate("NHWC") if axis not in layout)
        present = [axis for axis in "NHWC" if axis in layout]
        yield str(files[first]), {name: stack.squeeze(absent).transpose([present.index(axis) for axis in layout])}


def _layout(name: str, spec: TensorSpec) -> str:
    shape = spec.shape or ()
    layouts = {4: ("NHWC", "NCHW"), 3: ("HWC", "CHW")}.get(len(shape), ())
    for channels, layout in product(MODES, layouts):
        if shape[layout.index("C")] == channels:
            return layout
    if len(shape) in (2, 3):
        return "NHW"[-len(shape) :]
    raise ColdchainError(
        f"The input {name!r} has shape {list(shape)}, which is no image with 1, 3 or 4 channels. Use .npz examples."
    )


def _pixels(file: Path, sizes: dict[str, int | str], options: Images) -> Array:
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as opened:
            image: Any = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # converting 16-bit grey would clip it
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            image = image.convert(MODES[sizes.get("C", 1)])
    except (OSError, Image.DecompressionBombError) as error:
        raise ColdchainError(f"The image {file} cannot be read ({error}). Remove or replace it.") from error
    wanted = zip((sizes["W"], sizes["H"]), image.size, strict=True)
    size: Any = tuple(fixed if isinstance(fixed, int) else own for fixed, own in wanted)
    if sizes["W"] == sizes["H"] and isinstance(sizes["W"], str):
        size = (min(size), min(size))
    resize = ImageOps.fit if options.resize == "crop" else Image.Image.resize
    return np.atleast_3d(np.asarray(resize(image, size, Image.Resampling.BILINEAR)))
