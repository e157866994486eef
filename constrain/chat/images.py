"""Image inputs in chat messages. `MEDIA_MARKER` represents each image in the message text."""

import base64
import binascii
import io
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from constrain.errors import InvalidOption, import_optional_module
from constrain.utils.limits import MAX_IMAGE_PIXELS

if TYPE_CHECKING:
    from PIL.Image import Image

# The marker consists of digits, which template filters preserve, and is random, so that no input
# contains it.
MEDIA_MARKER = str(10**24 + secrets.randbelow(10**24))
IMAGE_PART_TYPES = ("image_url", "input_image")
# Pillow supports more formats, but decodes some of them by running an external program.
_SUPPORTED_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


@dataclass(frozen=True, repr=False)
class EncodedImage:
    data: bytes


def parse_image_part(part: Mapping[str, Any]) -> EncodedImage:
    """Decode the base64 data URL in `part`. Raise `InvalidOption` for any other URL."""
    image_url = part.get("image_url")
    url = image_url.get("url") if isinstance(image_url, Mapping) else image_url
    header, _, base64_data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InvalidOption(
            "'image_url' must be a data URL such as data:image/png;base64,... because nothing is "
            f"fetched; got {url!r:.60}"
        )
    try:
        return EncodedImage(base64.b64decode("".join(base64_data.split()), validate=True))
    except (binascii.Error, ValueError) as error:
        raise InvalidOption(f"the data in 'image_url' is not base64: {error}") from None


def decode_images(encoded_images: Sequence[EncodedImage]) -> list[Image]:
    """Decode `encoded_images` to RGB images with their EXIF orientation applied.

    Raises `InvalidOption` for an unsupported format, damaged data or too many pixels. The pixel
    count is checked before any pixel is decoded.
    """
    pil_image = import_optional_module("PIL.Image", "pictures")
    size_error = InvalidOption(
        f"the images in a prompt exceed the total limit of {MAX_IMAGE_PIXELS:,} pixels; use fewer "
        "or smaller images"
    )
    try:
        opened_images = [
            pil_image.open(io.BytesIO(image.data), formats=_SUPPORTED_IMAGE_FORMATS)
            for image in encoded_images
        ]
        if sum(image.width * image.height for image in opened_images) > MAX_IMAGE_PIXELS:
            raise size_error
        return list(map(_normalize_image, opened_images))
    except pil_image.DecompressionBombError:
        raise size_error from None
    except InvalidOption:
        raise
    except pil_image.UnidentifiedImageError:
        raise InvalidOption(
            f"the image format must be one of {', '.join(_SUPPORTED_IMAGE_FORMATS)}"
        ) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidOption(f"the image data is damaged: {error}") from error


def _normalize_image(image: Image) -> Image:
    """Apply the EXIF orientation and convert `image` to 8-bit RGB."""
    from PIL import Image, ImageOps

    oriented_image = ImageOps.exif_transpose(image)
    if oriented_image.mode.startswith("I;16"):
        oriented_image = oriented_image.point(lambda level: level / 256)
    if not oriented_image.has_transparency_data:
        return oriented_image.convert("RGB")
    # Composite on white, or dark text on a transparent background would become solid black.
    background = Image.new("RGBA", oriented_image.size, "white")
    return Image.alpha_composite(background, oriented_image.convert("RGBA")).convert("RGB")
