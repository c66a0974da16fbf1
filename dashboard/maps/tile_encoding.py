"""Encode the image of a tile in the format that is fastest for its mode."""

import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

JPEG_QUALITY = 90
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_COLOUR_TYPES = {"P": 3, "RGBA": 6}


class EncodedImage(NamedTuple):
    content: bytes
    media_type: str


def encode_png(image: Image.Image) -> bytes:
    """Encode an image of mode P or RGBA, without row filters, which would enlarge these images.

    The chunks are written here so that ISA-L can compress them, which is twice as fast as Pillow or libpng.
    """
    pixels = np.asarray(image).reshape(image.height, -1)
    rows = np.zeros((image.height, 1 + pixels.shape[1]), np.uint8)  # each begins with its filter type
    rows[:, 1:] = pixels
    chunks = {b"IHDR": struct.pack(">IIBB3x", *image.size, 8, PNG_COLOUR_TYPES[image.mode])}
    if image.mode == "P":
        chunks |= {b"PLTE": bytes(image.getpalette() or ()), b"tRNS": image.info["transparency"]}
    chunks |= {b"IDAT": bytes(imagecodecs.isal_encode(rows, 1)), b"IEND": b""}
    return PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", imagecodecs.deflate_crc32(name + data))
        for name, data in chunks.items()
    )


def encode_tile(image: Image.Image) -> EncodedImage:
    """Return a JPEG for an opaque image, a PNG of one pixel for a transparent one, and a full PNG otherwise."""
    if image.mode == "RGB":
        return EncodedImage(bytes(imagecodecs.jpeg8_encode(np.asarray(image), level=JPEG_QUALITY)), "image/jpeg")
    return EncodedImage(encode_png(Image.new("RGBA", (1, 1)) if is_transparent(image) else image), "image/png")


def is_transparent(image: Image.Image) -> bool:
    """Return whether an image of mode RGBA shows nothing, or one of mode P has a single, transparent index."""
    if image.mode == "RGBA":
        return image.getbbox() is None
    indices = np.asarray(image)
    return image.crop((0, 0, 1, 1)).convert("RGBA").getbbox() is None and bool((indices == indices[0, 0]).all())
