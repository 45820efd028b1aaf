"""Images, as users bring them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from detany3d import InputError
from detany3d.io.images import focal_35mm, image_bytes, image_size, read_image
from tests.helpers import assert_same, photo, shared

RGB = photo(0, 60, 40)


def saved(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def test_every_way_to_give_an_image_is_the_same_image(tmp_path):
    path = tmp_path / "no suffix"
    path.write_bytes(saved(Image.fromarray(RGB), "PNG"))
    with Image.open(path) as opened:
        for image in (path, str(path), path.read_bytes(), opened, RGB, np.asfortranarray(RGB)):
            assert (read_image(image) == RGB).all()
            assert (read_image(image_bytes(image)) == RGB).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_out_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(RGB), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == image_size(data) == ((40, 60) if orientation > 4 else (60, 40))
    for image in (data, Image.open(io.BytesIO(data)), upright):
        assert (read_image(image) == np.asarray(upright)).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(kind):
    grey = RGB[..., 0]
    assert (
        read_image(saved(Image.fromarray(grey.astype(np.uint16) * 257), kind)) == grey[..., None]
    ).all()


def test_cmyk_matches_its_rgb_reference():
    ours, reference = (read_image(shared(f"photos/cmyk{n}.jpg")) for n in ("", "_rgb_reference"))
    # The reference is a separate JPEG, converted with a colour profile. Inverted inks give 200.
    assert np.abs(ours.astype(int) - reference).mean() < 10


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF"])
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_an_image_or_an_input_error(kind):
    data, rng = saved(Image.fromarray(RGB), kind), np.random.default_rng(0)
    for cut in rng.integers(0, len(data) * 0.9, 20):
        with pytest.raises(InputError):
            read_image(data[:cut])
    for _ in range(40):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(0, 200, 2)] = rng.integers(0, 256, 2)
        try:
            shape = read_image(damaged.tobytes()).shape
        except InputError:
            continue
        assert shape == (*image_size(damaged.tobytes())[::-1], 3)


def test_every_sample_photo_gives_the_result_of_its_upright_rgb_equivalent(either):
    paths = sorted(shared("photos").iterdir())
    assert len(paths) >= 21
    for path in paths:
        with Image.open(path) as opened:
            upright = ImageOps.exif_transpose(opened)
        if upright.mode == "I;16":
            upright = Image.fromarray((np.asarray(upright) // 256).astype(np.uint8))
        rgb = np.asarray(upright.convert("RGB"))
        boxes = [[0, 0, rgb.shape[1] / 2, rgb.shape[0] / 2]]
        assert_same(either.detect(path, boxes=boxes), either.detect(rgb, boxes=boxes))


def test_the_eight_orientations_of_one_photo_are_one_picture():
    """Each is a separate JPEG with its own digit on it, so only coarse shapes are compared."""
    pictures = (
        Image.fromarray(read_image(shared(f"photos/orientation_{n}.jpg"))) for n in range(1, 9)
    )
    first, *others = (np.asarray(picture.reduce(15), int) for picture in pictures)
    mirrored = min(np.abs(np.flip(first, axis) - first).mean() for axis in (0, 1, (0, 1)))
    for other in others:
        assert np.abs(other - first).mean() < mirrored / 2


def test_a_phones_heic_is_upright_once():
    data = shared("photos/phone.heic").read_bytes()
    assert read_image(data).shape == (4032, 3024, 3)
    assert image_size(data) == (3024, 4032)
    with pytest.raises(InputError, match="truncated"):
        read_image(data[:400_000])


@pytest.mark.parametrize(
    ("name", "focal"),
    [("phone.heic", 28), ("camera_focal_35mm.jpg", 112), ("phone_focal_mm_only.jpg", None)],
)
def test_the_35_mm_focal_length_survives_the_wire_and_resizing_but_not_cropping(name, focal):
    path = shared(f"photos/{name}")
    with Image.open(path) as opened:
        small = opened.reduce(4)
    for image in (path, small, image_bytes(small)):
        assert focal_35mm(image) == focal
    assert focal_35mm(small.crop((0, 0, 100, 100))) is None
