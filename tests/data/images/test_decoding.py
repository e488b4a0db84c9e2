from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageOps

from bladenet.data.images import decoding
from bladenet.data.images.decoding import inspect_image, open_image
from bladenet.data.images.files import list_images
from bladenet.errors import BadInput
from tests.support.images import encode_png, make_noise_image, save_image, write_file

GREY = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_pillow_applies_it(tmp_path, suffix, orientation):
    file = save_image(make_noise_image(0), tmp_path / f"a.{suffix}", orientation)
    plain = save_image(make_noise_image(0), tmp_path / f"b.{suffix}")
    with Image.open(plain) as shown:
        shown = shown.copy()
    shown.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(shown)
    assert np.array_equal(open_image(file), expected)
    image_info = inspect_image("a", file, 8)
    assert (image_info.width, image_info.height, image_info.orientation) == (
        *expected.size,
        orientation,
    )


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("opaque.png", Image.fromarray(GREY).convert("LA")),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("16.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("12.tif", Image.fromarray((GREY * (4095 / 255)).round().astype(np.uint16))),
        ("float.tif", Image.fromarray((GREY / 255).astype(np.float32))),
        ("misnamed.jpg", Image.fromarray(GREY)),
    ],
)
def test_every_mode_gives_the_same_rgb(tmp_path, name, picture):
    file = save_image(picture, tmp_path / name, **{"format": "PNG"} if "mis" in name else {})
    assert np.array_equal(open_image(file), np.dstack([GREY] * 3))


def test_transparent_pixels_are_decoded_as_white(tmp_path):
    hidden = make_noise_image(0).convert("RGBA")
    hidden.putalpha(0)
    keyed = save_image(Image.new("P", (4, 4)), tmp_path / "keyed.png", transparency=0)
    for file in (save_image(hidden, tmp_path / "alpha.png"), keyed):
        assert np.all(np.asarray(open_image(file)) == 255)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif", "ppm"])
def test_a_corrupt_image_is_decoded_or_rejected_by_name(tmp_path, suffix):
    whole = save_image(make_noise_image(0), tmp_path / f"a.{suffix}", 6).read_bytes()
    for cut in (0, 20, len(whole) // 2):
        with pytest.raises(BadInput, match="tower 7 is damaged"):
            inspect_image("tower 7", whole[:cut], 8)
    rng = np.random.default_rng(0)
    for _ in range(60):
        content = bytearray(whole)
        for at in rng.integers(160, size=3):
            content[at] = rng.integers(256)
        try:
            assert inspect_image("tower 7", bytes(content), 8).thumbnail.shape == (8, 8, 3)
        except BadInput as error:
            assert "tower 7" in str(error)


@pytest.mark.parametrize("error_type", [IndexError, KeyError, ZeroDivisionError, AssertionError])
def test_any_decoder_exception_is_reported_as_damage(monkeypatch, error_type):
    content = encode_png(make_noise_image(0))
    monkeypatch.setattr(Image.Image, "getexif", Mock(side_effect=error_type("bad tag")))
    with pytest.raises(BadInput, match=r"tower 7 is damaged: .?bad tag"):
        inspect_image("tower 7", content, 8)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_rejected_from_the_header(side):
    with pytest.raises(BadInput, match=f"more than {decoding.MAX_PIXELS:,} pixels"):
        inspect_image("huge", f"P6 {side} {side} 255 ".encode(), 8)


def test_postscript_is_rejected_without_running_another_program():
    with pytest.raises(BadInput, match="none of JPEG"):
        inspect_image("a.jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", 8)


def test_listing_skips_hidden_files_and_symlink_loops_and_rejects_unsupported_photos(tmp_path):
    photo = save_image(make_noise_image(0), tmp_path / "day" / "A.JPG")
    for ignored_path in (
        "day/._A.JPG",
        "__MACOSX/b.jpg",
        "day/A.DNG",
        "run/run.json",
        "run/plot.png",
    ):
        write_file(tmp_path / ignored_path, "")
    (tmp_path / "day" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [photo]
    write_file(tmp_path / "phone.HEIC", "")
    with pytest.raises(BadInput, match=r"phone\.HEIC.*save them as JPEG"):
        list_images(tmp_path)
