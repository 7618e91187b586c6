"""Decoding and pixel preprocessing, shared by data preparation, prediction and served models.

Served models ship a copy of this file, so it imports only the standard library, NumPy, Pillow and, for HEIC, the
optional pillow-heif. A `preprocessing` mapping has these keys:

- `height`, `width`, `channels`: the output shape. With 2 or 4 channels every band is data; otherwise a second or
  fourth band is alpha.
- `resample`: the name of a Pillow filter.
- `resize`: `stretch` keeps the whole image, and `crop` keeps the largest central region of the output's aspect ratio.
- `background`: the grey level behind transparent pixels.
- `integer_range`, `float_range`: for integer images of over 8 bits and for float images, the values that map to 0 and
  255. Values outside are clipped. None selects the type's nominal range, and refuses values outside it.
"""

import io
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.ImageOps import fit as crop_and_resize

MAX_PIXELS = 80_000_000
# Pillow has more formats, but some of those run external programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
DEFAULT_PREPROCESSING = {"resize": "crop", "background": 255, "integer_range": None, "float_range": None}
"""The values of the optional keys when they are absent."""
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = bytes | str | Path | Image.Image | np.ndarray
DecodedImage = Image.Image | np.ndarray
"""A Pillow image in mode L, LA, RGB or RGBA, or an H x W x C array. A masked value is transparent."""


class UnreadableImageError(ValueError):
    """An image cannot be decoded or converted. The message gives the cause, without the image's name."""


def preprocess_image(source: ImageSource, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Return the uint8 H x W x C pixels for an encoded image, a path, a Pillow image or an H x W [x C] array."""
    pixels = bytearray(convert_image(decode_image(source), {**DEFAULT_PREPROCESSING, **preprocessing}))
    return np.frombuffer(pixels, np.uint8).reshape(preprocessing["height"], preprocessing["width"], -1)


def decode_image(source: ImageSource) -> DecodedImage:
    """Return the first frame of `source`, upright, at its own size and bit depth."""
    if isinstance(source, np.ndarray):
        return _validate_array(source)
    try:
        if isinstance(source, Image.Image):
            return _normalize_mode(_load_upright(source))
        with _open_file(source) as file:
            low_byte_tiles = _get_low_byte_tiles(file)
            _scale_transparent_level(file)
            image = _load_upright(file)
        if not low_byte_tiles:
            return _normalize_mode(image)
        with _open_file(source) as file:
            file.tile = low_byte_tiles
            values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(_load_upright(file))
        return values
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error


def convert_image(image: DecodedImage, preprocessing: Mapping[str, Any]) -> bytes:
    """Return the H x W x C bytes for the result of `decode_image`. `preprocessing` must have every key."""
    channel_count = preprocessing["channels"]
    if isinstance(image, np.ndarray):
        values = scale_to_uint8(image, preprocessing)
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if channel_count in (2, 4):
        if len(image.mode) != channel_count:
            raise UnreadableImageError(f"it has {len(image.mode)} channels, and {channel_count} are expected")
        # Pillow would premultiply by the last band if the bands were resized together.
        return Image.merge(image.mode, [_resize_image(band, preprocessing) for band in image.split()]).tobytes()
    if image.mode.endswith("A"):
        background = Image.new("RGBA", image.size, (*[preprocessing["background"]] * 3, 255))
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "L" if channel_count == 1 else "RGB"
    return _resize_image(image if image.mode == mode else image.convert(mode), preprocessing).tobytes()


def scale_to_uint8(values: np.ndarray, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Map H x W x C `values` to 0..255. A mask becomes an alpha band."""
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    data: np.ndarray = np.ma.getdata(values).astype(np.float32 if is_float else np.int64)
    if is_float and not np.isfinite(data).all():
        raise UnreadableImageError("it has NaN or infinite values")
    fitted_range = preprocessing["float_range" if is_float else "integer_range"]
    low, high = fitted_range or (0, 1 if is_float else 65535 if values.dtype.itemsize in (2, 4) else 255)
    if not fitted_range and not low <= data.min() <= data.max() <= high:
        raise UnreadableImageError(f"its values range from {data.min()} to {data.max()}, outside {low} to {high}")
    data = data.clip(low, high) - low
    result = (np.rint(data * (255 / (high - low))) if is_float else data * 256 // (high - low + 1)).astype(np.uint8)
    if preprocessing["channels"] in (1, 3) and values.shape[2] in (2, 4) and values.dtype.str[1:] == "u2":
        result[..., -1] = values[..., -1] >> 8  # Alpha spans its type, whatever the range of the colour bands.
    if np.ma.is_masked(values):
        return np.dstack([result, ~np.ma.getmaskarray(values) * np.uint8(255)])
    return result


def _validate_array(values: np.ndarray) -> np.ndarray:
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or not values.size or values.shape[2] > 4 or values.dtype.kind not in "uifb":
        raise UnreadableImageError(
            f"an array of shape {values.shape} and type {values.dtype} is not H x W x C numbers with 1 to 4 channels"
        )
    if values.shape[0] * values.shape[1] > MAX_PIXELS:
        raise UnreadableImageError(f"larger than the limit of {MAX_PIXELS:,} pixels")
    return values * np.uint8(255) if values.dtype.kind == "b" else values


@cache
def _list_formats() -> list[str]:
    available = set(Image.registered_extensions().values())
    return [name for name in FORMATS if name in available]


def _open_file(source: bytes | str | Path) -> ImageFile:
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=_list_formats())
    except UnidentifiedImageError:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream:
            if stream.read(12)[8:] not in HEIF_BRANDS:
                raise
    try:
        from pillow_heif import register_heif_opener
    except ImportError as error:
        raise UnreadableImageError("HEIC needs the heic extra: pip install pillow-heif") from error
    register_heif_opener()
    return Image.open(file, formats=["HEIF"])


def _get_low_byte_tiles(file: ImageFile) -> list[Any]:
    """Pillow keeps only the high byte of 16-bit colour. With the byte order swapped, it decodes the low byte."""
    swapped_orders = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in file.tile if file.format in ("PNG", "TIFF") and "transparency" not in file.info else ():
        raw_mode, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if str(raw_mode)[:-1] not in ("RGB;16", "RGBA;16"):
            return []
        swapped = str(raw_mode)[:-1] + swapped_orders[str(raw_mode)[-1]]
        tiles.append(tile._replace(args=(swapped, *others) if others else swapped))
    return tiles


def _scale_transparent_level(file: ImageFile) -> None:
    """Pillow scales a 2- or 4-bit grey PNG to 8 bits, but not its transparent level."""
    if file.format == "PNG" and file.mode == "L" and "transparency" in file.info:
        max_level = {"L;2": 3, "L;4": 15}.get(str(file.tile[0].args), 255)
        if file.info["transparency"] <= max_level:
            file.info["transparency"] *= 255 // max_level


def _load_upright(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    method = None
    with suppress(Exception):  # Corrupt EXIF raises many exception types, and leaves the pixels valid.
        method = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if method is None else image.transpose(method)


def _normalize_mode(image: Image.Image) -> DecodedImage:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to 0..255.
        values = np.asarray(image)[..., None]
        return np.ma.masked_equal(values, image.info["transparency"]) if "transparency" in image.info else values
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image, mode = image.convert("RGBA"), f"{mode}A"
    return image if image.mode == mode else image.convert(mode)


def _resize_image(image: Image.Image, preprocessing: Mapping[str, Any]) -> Image.Image:
    size = preprocessing["width"], preprocessing["height"]
    if image.size == size:
        return image
    resample = Image.Resampling[preprocessing["resample"].upper()]
    return crop_and_resize(image, size, resample) if preprocessing["resize"] == "crop" else image.resize(size, resample)
