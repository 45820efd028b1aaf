"""Calibration as people type it, and as their tools save it."""

import json

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from detany3d import InputError, read_calibration
from tests.helpers import shared

MATRIX = [[700, 0, 320.5], [0, 710, 240], [0, 0, 1]]
FLAT, LENS = [n for row in MATRIX for n in row], [-0.2, 0.1, 0.001, 0.002, 0.03]
PARTS = {"fx": 700, "fy": 710, "cx": 320.5, "cy": 240}
ROS = f"""image_width: 640
image_height: 480
camera_matrix: {{rows: 3, cols: 3, data: {FLAT}}}
distortion_model: plumb_bob
distortion_coefficients: {{rows: 1, cols: 5, data: {LENS}}}
projection_matrix: {{rows: 3, cols: 4, data: [600, 0, 320, -60, 0, 600, 240, 0, 0, 0, 1, 0]}}
"""
RAW, NUSCENES = "kitti_raw/calib_cam_to_cam.txt", "nuscenes/calibrated_sensor.json"


@pytest.fixture
def read(tmp_path):
    def run(content, *camera, **options):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "k").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_calibration(tmp_path / "k", *camera, **options)

    return run


def parts(calibration):
    return calibration.intrinsics.flat[[0, 4, 2, 5]]


@pytest.mark.parametrize(
    ("name", "options", "pinhole", "k1"),
    [
        ("kitti_object/calib/000000.txt", {}, [707.0493, 707.0493, 604.0814, 180.5066], 0),
        (
            "kitti_object/calib/000010.txt",
            {"camera": "P3"},
            [721.5377, 721.5377, 609.5593, 172.854],
            0,
        ),
        ("kitti_tracking/0001.txt", {"camera": 2}, [721.5377, 721.5377, 609.5593, 172.854], 0),
        (RAW, {"camera": "02", "size": (1241, 376)}, [718.856, 718.856, 607.1928, 185.2157], 0),
        (
            RAW,
            {"camera": "image_02", "size": (1392, 512)},
            [960.1149, 954.8911, 694.7923, 240.3547],
            -0.3685917,
        ),
        (
            RAW,
            {"camera": "P3", "rectified": False},
            [904.9931, 900.4945, 695.7698, 238.982],
            -0.3735725,
        ),
        (
            "ros/camera_info.yaml",
            {"rectified": False},
            [1168.68, 1169.01, 295.015, 252.247],
            -1.04482,
        ),
        ("ros/camera_info.yaml", {"rectified": True}, [1168.68, 1169.01, 295.015, 252.247], 0),
        ("colmap/pinhole/cameras.txt", {}, [2567.9902, 2567.9902, 1928.3684, 1080.0807], 0),
        ("colmap/simple_radial/cameras.txt", {}, [6876.88, 6876.88, 2120, 1415], 0.206773),
        ("colmap/many_cameras/cameras.txt", {"camera": 2}, [1820.235374, 1820.235374, 540, 960], 0),
        ("cityscapes/retyped_camera.json", {}, [2262.52, 2265.30179, 1096.98, 513.137], 0),
        ("sunrgbd/intrinsics.txt", {}, [529.5, 529.5, 365, 265], 0),
    ],
)
def test_real_files_also_as_windows_saves_them(read, name, options, pinhole, k1):
    text = shared(f"native/{name}").read_text()
    for content in (
        text,
        "\ufeff" + text.replace("\n", "\r\n").replace(": ", ":\xa0") + "\r\n\r\n",
    ):
        found = read(content, **options)
        assert_allclose([*parts(found), found.distortion[0]], [*pinhole, k1])
        assert found.size is None or found.camera(*found.size).source == "given"


@pytest.mark.parametrize("name", ["out_camera_data.yml", "tutorial_camera_charuco.yml"])
@pytest.mark.parametrize("suffix", [".yml", ".xml", ".json"])
def test_opencvs_files_read_as_opencv_reads_them(name, suffix, tmp_path):
    path, copy = shared(f"native/opencv/{name}"), tmp_path / f"copy{suffix}"
    source, target = cv2.FileStorage(str(path), 0), cv2.FileStorage(str(copy), 1)
    values = {
        key: source.getNode(key).mat() for key in ("camera_matrix", "distortion_coefficients")
    }
    for key, value in values.items():
        target.write(key, value)
    target.release()
    for found in (read_calibration(path, size=(640, 480)), read_calibration(copy)):
        assert_allclose(found.intrinsics, values["camera_matrix"])
        assert_allclose(found.distortion, [*values["distortion_coefficients"].flat, 0, 0, 0])


def test_every_nuscenes_camera_is_found_by_its_token():
    path = shared(f"native/{NUSCENES}")
    for record in [one for one in json.loads(path.read_text()) if one["camera_intrinsic"]][::7]:
        found = read_calibration(path, record["token"])
        assert found.intrinsics.tolist() == record["camera_intrinsic"]
        assert found.pose[:3, 3].tolist() == record["translation"]
        assert found.pose[2, 1] < -0.99  # the camera's down is the vehicle's


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("colmap/many_cameras/cameras.txt", {}, "several cameras.*1, 2, 3, .* 80$"),
        ("colmap/many_cameras/cameras.txt", {"camera": 81}, "no camera 81.* 1, 2"),
        (NUSCENES, {}, r"several cameras.* \w{32} \(CAM_BACK\)"),
        (NUSCENES, {"camera": "cam_front"}, r"have that name.* \w{32} \(CAM_FRONT\)"),
        (RAW, {}, r"several cameras.*00 \(image_00\)"),
        (RAW, {"camera": 2}, "--raw or --rectified"),
        (RAW, {"camera": 2, "size": (1242, 375)}, "1392x512 or 1241x376"),
        (RAW, {"camera": 2, "size": (1241, 376), "rectified": False}, "another image size"),
        ("ros/camera_info.yaml", {"size": (640, 480)}, "--raw or --rectified"),
        ("opencv/out_camera_data.yml", {"size": (1280, 960)}, "another image size"),
        ("opencv/out_camera_data.yml", {"rectified": True}, "no rectified camera"),
        ("kitti_tracking/0001.txt", {"rectified": False}, "no raw camera"),
        ("nuscenes/sensor.json", {}, "holds no camera"),
        ("omni3d/stats.json", {}, "holds no camera"),
        ("kitti_object/label_2/000000.txt", {}, "'Pedestrian' is not a number"),
    ],
)
def test_real_files_that_leave_a_choice_say_which(name, options, message):
    with pytest.raises(InputError, match=message):
        read_calibration(shared(f"native/{name}"), **options)


@pytest.mark.parametrize(
    "text",
    [
        "700,710,320.5,240",
        "700 0 320.5\r\n0 710 240\r\n0 0 1\r\n",
        "\ufeff# camera: front\n7e2;0;320.5\n0;710;240\n0;0;1",
        "[[700, 0, 320.5],\n [0, 710, 240],\n [0, 0, 1]]",
        '"700","710","320.5","240"',
        "700 0 320.5 0  0 710 240 0  0 0 1 0",
    ],
)
def test_numbers_typed_or_in_a_file(read, text):
    for found in (read(text), read_calibration(text.lstrip("\ufeff"))):
        assert found.intrinsics.tolist() == MATRIX


@pytest.mark.parametrize(
    ("content", "camera"),
    [
        ({**PARTS, "distortion": LENS}, None),
        ({**PARTS, **dict(zip(["k1", "k2", "p1", "p2", "k3"], LENS, strict=True))}, None),
        ({"K": MATRIX, "D": [LENS], "width": 640, "height": 480}, None),
        ({"camera_matrix": FLAT, "distCoeffs": LENS}, None),
        ({"intrinsics": PARTS, "dist_coeffs": LENS}, None),
        ({"cameras": {"Left": {"K": MATRIX, "dist": LENS}, "right": PARTS}}, "left"),
        (f"height: 480\nwidth: 640\nk: {FLAT}\nd: {LENS}\np: {[0] * 12}\n---\n", None),
        (
            f"7 FULL_OPENCV 640 480 700 710 320.5 240 {' '.join(map(str, LENS))} 0 0 0\n8 FOV 1",
            7,
        ),
    ],
)
def test_records_with_a_lens(read, content, camera):
    found = read(content, camera, size=(640, 480))
    assert found.intrinsics.tolist() == MATRIX
    assert found.distortion.tolist() == [*LENS, 0, 0, 0]


def test_a_fisheyes_rectified_camera_is_usable(read):
    found = read(ROS.replace("plumb_bob", "equidistant"), rectified=True)
    assert (parts(found).tolist(), found.offset.tolist()) == ([600, 600, 320, 240], [-0.1, 0, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "it is empty"),
        ("700,700,320", "has 3 numbers"),
        ("700,700,320,240,#REF!,0", "'#REF!' is not a number"),
        ("700 0 0\n0 700 0\n320 240 1", "transposed"),
        ("700,5 700,5 320,5 240,5", "has 8 numbers"),
        ("700".encode("utf-16"), "not UTF-8"),
        ("P2: 700 0 320", "P2 has 3 numbers, and needs 12"),
        ("P2: 700 0 320\nP2: 701 0 320", "P2 twice"),
        ("1 OPENCV_FISHEYE 640 480 1 1 1 1 0 0 0 0", "'OPENCV_FISHEYE' is not supported"),
        ("1 PINHOLE 640 480 700 320 240", "has 5 numbers, and needs 6"),
        (ROS.replace("plumb_bob", "equidistant"), "'equidistant' is not supported"),
        ({**PARTS, "fisheye_model": 1}, "'fisheye' is not supported"),
        ({**PARTS, "D": LENS[:4]}, "may be a fisheye's"),
        ({**PARTS, "k1": 0.1, "k2": 0, "k3": 0, "k4": 0.1}, "fisheye"),
        ({**PARTS, "D": [0.1] * 12}, "thin prism"),
        ({**PARTS, "distortion": {"radial": [0.1]}}, "terms must be among"),
        ({"fx": 700, "cx": 320, "cy": 240}, "has no fy"),
        ('{"fx": 700,', "cannot be parsed"),
        ("K: !!python/object/apply:os.getcwd []", "has 0 numbers"),
        ("K: &a [*a]", "cannot be parsed"),
    ],
)
def test_unclear_files_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, rectified=False if "equidistant" in str(content) else None)


def test_random_intrinsics_read_back_exactly():
    rng = np.random.default_rng(0)
    for numbers in (10 ** rng.uniform(-6, 18, (100, 4))).tolist():
        text = str(rng.choice([",", ", ", " ", "\t", ";"])).join(map(repr, numbers))
        assert parts(read_calibration(text)).tolist() == numbers


@pytest.mark.parametrize(
    "text",
    [
        ROS,
        json.dumps({"cameras": {"a": {"K": MATRIX, "D": LENS, "resolution": [640, 480]}}}),
        json.dumps(
            [
                {
                    "token": "a",
                    "camera_intrinsic": MATRIX,
                    "rotation": [1, 0, 0, 0],
                    "translation": [0, 0, 1],
                }
            ]
        ),
        f"S_02: 640 480\nK_02: {FLAT}\nD_02: {LENS}\n"
        "S_rect_02: 600 400\nP_rect_02: 9 0 1 0 0 9 1 0 0 0 1 0",
        "1 RADIAL 640 480 700 320 240 0.1 0",
    ],
    ids=["ros", "json", "nuscenes", "kitti", "colmap"],
)
def test_damage_gives_a_camera_or_an_input_error(read, text):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        start = rng.integers(len(text))
        damaged = (
            text[:start]
            + rng.choice([*'0-e.:[]{}"\n ', "nan", "null"])
            + text[start + rng.integers(6) :]
        )
        try:
            assert np.isfinite(read(damaged, size=(640, 480), rectified=False).intrinsics).all()
        except InputError:
            refused += 1
    assert 0 < refused < 200
