"""Calls Pillow's decoders directly for small PNG and JPEG files with no metadata that affects the pixels.

For a 32x32 file, `Image.open` spends as long parsing the header in Python as the decoder spends on the pixels, so
this halves the decoding time. Files with transparency, EXIF, a palette or 16 bits go to `pixels.decode_image`.
"""

import struct
import zlib

from PIL import Image

MAX_BYTES = 1 << 16
MAX_SIDE = 1024
PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
PNG_MODES = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB"}  # 8 bits, not interlaced
PNG_IGNORED = {b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"tIME", b"bKGD"}
JPEG_MODES = {1: "L", 3: "RGB"}
JPEG_FRAMES = {0xFFC0, 0xFFC2}  # baseline and progressive
JPEG_IGNORED = {0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE}  # JFIF, tables, restart interval, comment
JPEG_SCAN = 0xFFDA


def decode_simple_file(file: str | bytes) -> Image.Image | None:
    """Return the image that `Image.open` would, or None if `file` is large, corrupt or has other metadata."""
    try:
        if isinstance(file, str):
            with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
                file = stream.read(MAX_BYTES)
        if len(file) < MAX_BYTES and file.startswith(PNG_START):
            return _decode_png(file)
        if len(file) < MAX_BYTES and file.startswith(b"\xff\xd8"):
            return _decode_jpeg(file)
    except (OSError, ValueError, KeyError, struct.error):
        pass  # Image.open will report the error.
    return None


def _decode_png(data: bytes) -> Image.Image | None:
    width, height, pixel_format = struct.unpack_from(">II5s", data, 16)
    offset, parts = 8, []
    while True:
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        end = offset + 8 + length
        if zlib.crc32(data[offset + 4 : end]).to_bytes(4) != data[end : end + 4]:
            return None
        if chunk_type == b"IDAT":
            parts.append(data[offset + 8 : end])
        elif chunk_type == b"IEND":
            return _run_decoder(PNG_MODES[pixel_format], width, height, b"".join(parts), "zip")
        elif offset > 8 and chunk_type not in PNG_IGNORED:
            return None
        offset = end + 4


def _decode_jpeg(data: bytes) -> Image.Image | None:
    offset, frames = 2, []
    while True:
        marker, length = struct.unpack_from(">HH", data, offset)
        if marker in JPEG_FRAMES:
            frames.append(struct.unpack_from(">BHHB", data, offset + 4))
        elif marker == JPEG_SCAN:
            ((bits, height, width, channels),) = frames
            return _run_decoder(JPEG_MODES[channels], width, height, data, "jpeg", "") if bits == 8 else None
        elif marker not in JPEG_IGNORED:
            return None
        offset += length + 2


def _run_decoder(mode: str, width: int, height: int, data: bytes, decoder: str, *arguments: str) -> Image.Image | None:
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        return None
    return Image.frombytes(mode, (width, height), data, decoder, mode, *arguments)
