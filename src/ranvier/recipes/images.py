"""Reads and writes images at their own depth, with their channels, colour profile and metadata."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.errors import InputError
from ranvier.recipes.files import atomic_path
from ranvier.runtime.extras import require

MOST_PIXELS = 1 << 28
_FULL_SCALE = {"uchar": 255.0, "ushort": 65535.0, "short": 65535.0, "float": 1.0}
_COLOURS = {"b-w": 1, "grey16": 1, "srgb": 3, "rgb": 3, "rgb16": 3, "scrgb": 3, "cmyk": 4}

_JPEG = {"Q": 95, "subsample_mode": "off"}
_TIFF = {"compression": "deflate", "predictor": "none"}
_WRITERS: dict[str, dict[str, Any]] = {
    **{".png": {"palette": False, "compression": 3}, ".tif": _TIFF, ".tiff": _TIFF},
    **{".jpg": _JPEG, ".jpeg": _JPEG, ".webp": {"lossless": True, "exact": True}},
}
SUFFIXES = tuple(_WRITERS)


@dataclass(frozen=True)
class Picture:
    """Upright `pixels` (H, W, channels), of which the first `colours` channels are not alpha or other extras."""

    pixels: np.ndarray
    colours: int
    full_scale: float
    source: Any

    def with_colours(self, values: np.ndarray) -> "Picture":
        pixels = self.pixels.copy()
        pixels[..., : self.colours] = values
        return replace(self, pixels=pixels)


def _vips() -> Any:
    require("recipes", "pyvips")
    import pyvips

    pyvips.block_untrusted_set(True)
    return pyvips


def read_image(path: Path) -> Picture:
    """Decode a still image. A palette is expanded, and an orientation tag applied."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: {'it is not a file' if path.exists() else 'there is no such file'}")
    pyvips = _vips()
    try:
        image = pyvips.Image.new_from_source(pyvips.Source.new_from_file(str(path)), "", fail_on="error")
        _check_kind(path, image)
        image = image.autorot()
        pixels = image.numpy().reshape(image.height, image.width, image.bands)
    except pyvips.Error as error:
        raise InputError(f"cannot read {path} as an image: {_reason(error)}") from error
    if image.format == "float" and not np.isfinite(pixels).all():
        raise InputError(f"{path} holds NaN or infinite values")
    colours = min(image.bands, _COLOURS.get(image.interpretation, image.bands))
    return Picture(pixels, colours, _FULL_SCALE[image.format], image)


def _check_kind(path: Path, image: Any) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise InputError(f"{path} is {image.width} x {image.height}, over the limit of {MOST_PIXELS:,} pixels")
    if image.get_typeof("n-pages") and image.get("n-pages") > 1:
        raise InputError(f"{path} holds {image.get('n-pages')} pages or frames; save each as a file of its own")
    if image.format not in _FULL_SCALE or image.coding != "none":
        raise InputError(f"{path} has {image.format} samples; only 8-bit, 16-bit and float32 ones are supported")


def used_range(pixels: np.ndarray, full_scale: float) -> tuple[float, float]:
    """The lowest value, and the least `full_scale * 2**n` that spans the rest.

    Models expect images that fill [0, 1], and would take twelve bits kept in sixteen for a flat one.
    """
    lowest, highest = float(pixels.min()), float(pixels.max())
    return lowest, full_scale * 2.0 ** math.ceil(math.log2((highest - lowest) / full_scale or 1.0))


def grey_pictures(folder: Path, smallest: int = 1) -> tuple[Iterator[np.ndarray], int]:
    """The pictures under `folder`, read one at a time as float32 grey on [0, 1], and how many there are."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    visible = (path for path in folder.rglob("*") if not any(p.startswith(".") for p in path.relative_to(folder).parts))
    paths = sorted(path for path in visible if path.suffix.lower() in SUFFIXES and path.is_file())
    if not paths:
        raise InputError(f"{folder} holds no pictures ({', '.join(SUFFIXES)})")

    def grey(path: Path) -> np.ndarray:
        picture = read_image(path)
        height, width, _ = picture.pixels.shape
        if min(height, width) < smallest:
            raise InputError(f"{path} is {width} x {height}, smaller than the {smallest} x {smallest} needed")
        values = picture.pixels[..., : picture.colours].mean(2, dtype=np.float32)
        lowest, span = used_range(values, picture.full_scale)
        return (values if 0 <= lowest <= values.max() <= span else values - lowest) / span

    return map(grey, paths), len(paths)


def check_writable(picture: Picture, path: Path) -> None:
    """Refuse a file name whose format would lose some of the picture's depth or channels."""
    suffix, dtype, channels = path.suffix.lower(), picture.pixels.dtype, picture.pixels.shape[2]
    if suffix not in _WRITERS:
        raise InputError(f"cannot tell a format from the name {path}; end it with one of {', '.join(SUFFIXES)}")
    extras, standard = channels - picture.colours, picture.source.interpretation in _COLOURS
    fits = {
        ".png": standard and dtype.kind == "u" and picture.colours < 4 and extras <= 1,
        ".webp": standard and dtype == np.uint8 and picture.colours == 3 and extras <= 1,
    } | dict.fromkeys((".jpg", ".jpeg"), standard and dtype == np.uint8 and not extras)
    if not fits.get(suffix, True):
        other = ".png or .tif" if fits[".png"] else ".tif"
        raise InputError(f"{suffix} cannot hold this image's {channels} channels of {dtype}; write it as {other}")


def write_image(picture: Picture, path: Path) -> None:
    check_writable(picture, path)
    pyvips = _vips()
    source, (height, width, channels) = picture.source, picture.pixels.shape
    image = pyvips.Image.new_from_memory(np.ascontiguousarray(picture.pixels), width, height, channels, source.format)
    image = image.copy(interpretation=source.interpretation, xres=source.xres, yres=source.yres)
    for name in source.get_fields():
        if name.startswith(("icc-", "exif-", "xmp-", "iptc-", "png-comment-", "resolution-unit", "image-description")):
            image.set_type(source.get_typeof(name), name, source.get(name))
    image.set_type(pyvips.GValue.gint_type, "orientation", 1)  # or the old tag comes back with the EXIF block
    with atomic_path(path) as partial:
        try:
            partial.write_bytes(image.write_to_buffer(path.suffix.lower(), **_WRITERS[path.suffix.lower()]))
        except pyvips.Error as error:
            raise InputError(f"cannot write {path}: {_reason(error)}") from error


def _reason(error: Any) -> str:
    return (error.detail or error.message).strip().splitlines()[0]
