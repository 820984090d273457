import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from headrace import limits
from headrace.errors import HeadraceError
from headrace.formats.image import ImageFile, read_images

RED, WHITE = (255, 0, 0), (255, 255, 255)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def half_red(mode="RGB"):
    image = Image.new("RGB", (32, 16), WHITE)
    image.paste(RED, (0, 0, 16, 16))
    return image.convert(mode)


def transparent():
    image = Image.new("RGBA", (32, 16))  # black, where it does not show
    image.paste((*RED, 255), (0, 0, 16, 16))
    return image


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return saved(half_red().rotate(90, expand=True), "JPEG", exif=exif)


def png_of_size(width, height):
    """A header, and no pixels to speak of."""
    data = bytearray(saved(half_red("1"), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


FILES = {
    "png": saved(half_red(), "PNG"),
    "jpeg": saved(half_red(), "JPEG"),
    "cmyk": saved(half_red("CMYK"), "JPEG"),
    "exif": turned(),
    "damaged exif": saved(half_red(), "PNG", exif=b"Exif\0\0nonsense"),
    "webp": saved(half_red(), "WEBP"),
    "bmp": saved(half_red(), "BMP"),
    "animated gif": saved(half_red("P"), "GIF", save_all=True, append_images=[Image.new("P", (32, 16))]),
    **{f"transparent {format}": saved(transparent(), format) for format in ("PNG", "WEBP", "GIF")},
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_shows_the_same_picture(kind):
    image = ImageFile("it", FILES[kind]).decode()
    assert (image.mode, image.size) == ("RGB", (32, 16))
    np.testing.assert_allclose([image.getpixel((4, 8)), image.getpixel((28, 8))], [RED, WHITE], atol=6)


@pytest.mark.parametrize("values", [np.full((4, 4), 100, np.uint8), np.full((4, 4), 100 * 257, np.uint16)])
def test_grey(values):
    assert ImageFile("it", saved(Image.fromarray(values), "PNG")).decode().getpixel((1, 1)) == (100,) * 3


def test_base64_as_clients_write_it():
    data = FILES["jpeg"]
    plain, url_safe = base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")
    texts = [plain, url_safe, base64.encodebytes(data).decode(), f"data:image/png;base64,{plain}"]
    assert [image.data for image in read_images(texts)] == [data] * 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<svg/>", "it is damaged, or none of PNG, JPEG"),
        (saved(half_red(), "TIFF"), "it is damaged, or none of"),
        (FILES["png"][:60], "it is damaged: image file is truncated"),
        (png_of_size(8193, 8192), "it: more than the limit of 67,108,864 pixels"),
        (png_of_size(100000, 100000), "it: more than the limit of 67,108,864 pixels"),
        (png_of_size(2**26, 1), "it: more than the limit of 65,535 pixels on a side"),
        (bytes(limits.IMAGE_BYTES + 1), "it: more than the limit of 33,554,432 bytes"),
    ],
    ids=range(7),
)
def test_bad_files_are_named(data, message):
    with pytest.raises(HeadraceError, match=message):
        ImageFile("it", data).decode()


@pytest.mark.parametrize(
    "source", ["https://example.com/a.png", "file:///etc/hostname", "data:image/png,AAAA", ""]
)
def test_only_inline_data_is_read(source):
    with pytest.raises(HeadraceError, match="image 2 of 2 must be given as base64"):
        read_images([base64.b64encode(FILES["png"]).decode(), source])


def test_a_requests_limits_come_before_decoding():
    undecodable = base64.b64encode(png_of_size(8192, 8192)).decode()
    with pytest.raises(limits.LimitError, match="1,073,741,824 pixels"):
        read_images([undecodable] * 17)
    with pytest.raises(limits.LimitError, match="512 images"):
        read_images([undecodable] * 513)
