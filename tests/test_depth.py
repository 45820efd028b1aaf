"""Measured depth: reading it, projecting a sweep, and placing boxes at it."""

import io
import json

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from detany3d import Boxes3D, Calibration, InputError, project_lidar, read_calibration, read_depth
from detany3d.cli.main import main
from detany3d.geometry.camera import Camera, project
from detany3d.geometry.prompts import Prompts
from detany3d.geometry.readings import Readings, place
from tests.helpers import K, assert_same, photo, shared

CAMERA = Camera(640, 360, K, "given")
BOX = [250, 120, 350, 220]  # of a 2 m cube whose front is 10 m away


def cube(background=30.0):
    depth = np.full((360, 640), background, np.float32)
    depth[120:220, 250:350] = 10
    return depth


def thin():
    depth = cube()
    depth[120:220, 250:350][:, np.arange(100) % 10 > 3] = 30
    return depth


def occluded():
    depth = cube()
    depth[:, 278:322] = 4
    return depth


def sparse():
    return occluded() * (np.random.default_rng(0).random((360, 640)) < 0.004)


def with_holes():
    depth = cube()
    depth[::2], depth[1::4], depth[:, ::3] = np.nan, np.inf, -1
    return depth


@pytest.mark.parametrize("scene", [cube, thin, occluded, sparse, with_holes, lambda: cube(10)])
@pytest.mark.parametrize("guess", [3, 30])
def test_a_box_goes_to_its_own_surface_whatever_is_behind_or_before_it(scene, guess):
    found = Boxes3D([[0, 0, guess]] * 2, [[2, 2, 2]] * 2, box2d=[BOX] * 2)
    prompts = Prompts.parse([BOX], [[[261, 170], [341, 170]]])
    placed = place(found, prompts, CAMERA, Readings.of(scene(), CAMERA, CAMERA))
    assert_allclose(placed.center, [[0, 0, 11]] * 2)
    assert placed.scale_source.tolist() == ["depth"] * 2


def test_real_lidar_brings_misplaced_true_boxes_back(annotations):
    errors = []
    for frame in (one for one in annotations["images"] if "kitti" in one.get("depth_path", "")):
        camera = Camera(frame["width"], frame["height"], np.array(frame["K"]), "given")
        depth = read_depth(shared(f"frames/{frame['depth_path']}"), "kitti")
        readings = Readings.of(depth, camera, camera)
        for one in annotations["annotations"]:
            if one["image_id"] == frame["id"] and one["visibility"] == 1 and one["truncation"] == 0:
                far = Boxes3D(
                    [np.multiply(one["center_cam"], 1.6)], [one["dimensions"][::-1]], [one["R_cam"]]
                )
                placed = place(far, Prompts.parse([one["bbox2D_tight"]], None), camera, readings)
                if placed.scale_source[0] == "depth":
                    errors.append(abs(placed.center[0, 2] / one["center_cam"][2] - 1))
    assert len(errors) >= 12
    assert np.median(errors) < 0.02
    assert max(errors) < 0.1


def test_depth_moves_only_the_boxes_that_have_enough_readings(either):
    depth = cube(0)
    depth[300, 50:53] = 7
    request = {"boxes": [BOX, [20, 280, 80, 320]], "points": [[[300, 170]]]}
    scene = either.encode(photo(), K, depth)
    depth[:] = 1  # the scene has its own copy
    found, alone = either.detect(scene, **request), either.detect(photo(), intrinsics=K, **request)
    assert found.scale_source.tolist() == ["depth", "model", "depth"]
    assert_same(found[1], alone[1])
    assert_same(found, alone, ignore=["center", "scale_source"])
    assert_allclose(project(K, found.center), project(K, alone.center))
    for box in found[[0, 2]]:  # the line of sight to its middle enters it at the measured depth
        entry = (box.center[0] * 10 / box.center[0, 2] - box.center[0]) @ box.rotation[0]
        assert np.abs(entry / box.size[0]).max() == pytest.approx(0.5)


def saved(array, kind):
    buffer = io.BytesIO()
    np.save(buffer, array) if kind == "npy" else Image.fromarray(array).save(buffer, kind)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("kind", "dtype", "unit", "steps"),
    [
        ("png", np.uint16, "mm", 1000),
        ("png", np.uint16, "kitti", 256),
        ("png", np.uint16, "1/5000", 5000),
        ("tiff", np.float32, "m", 1),
        ("ppm", np.uint16, 0.01, 100),
        ("npy", np.float64, "m", 1),
        ("npy", np.int32, "cm", 100),
    ],
)
def test_every_unit_and_file_gives_the_same_metres(kind, dtype, unit, steps):
    metres = np.array([[0, 1.25, 12.5], [0.5, 0, 3]])
    stored = (metres * steps).astype(dtype)
    stored[0, 0] = np.nan if steps == 1 else 65535
    for source in (stored, saved(stored, kind)):
        assert_allclose(read_depth(source, unit), metres, rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "unit", "message"),
    [
        (saved(photo(), "png"), "mm", "one channel of 16 bits"),
        (saved(photo()[..., 0], "png"), "mm", "one channel of 16 bits"),
        (saved(np.array([{}]), "npy"), "m", "holds objects"),
        (saved(cube(), "npy")[:999], "m", "damaged"),
        (saved(np.full((4, 4), 2500, np.uint16), "png"), "m", "unit must be another"),
        (cube(), "feet", "unit must be m, cm"),
        (cube(), 1000, "metres in one step"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unclear_depth_is_refused(source, unit, message):
    with pytest.raises(InputError, match=message):
        read_depth(source, unit)


def test_kittis_sweep_projects_to_its_depth_image():
    calibration = read_calibration(shared("native/kitti_object/calib/000010.txt"))
    sweep = np.fromfile(shared("native/kitti_object/velodyne/000010.bin"), "<f4").reshape(-1, 4)
    ours = project_lidar(sweep, calibration, (1242, 375))
    theirs = read_depth(shared("frames/depth/kitti_000010.png"), "kitti")
    assert np.count_nonzero(ours) == pytest.approx(np.count_nonzero(theirs), rel=0.01)
    both = (ours > 0) & (theirs > 0)  # the two round to pixels half a pixel apart, at most
    assert both.sum() > 3000
    assert np.quantile(np.abs(ours - theirs)[both], 0.9) < 1 / 256


def test_a_sweep_goes_through_the_lens_and_the_nearest_point_wins():
    lens = Calibration(K, [-0.3, 0, 0.002, 0])
    points = np.array([[2, 1, 5], [4, 2, 10], [2, 1, -5], [9, 0, 5], [np.nan, 0, 1]])
    depth = project_lidar(points, lens, (640, 360), np.eye(4))
    x, y = cv2.projectPoints(points[:1], np.zeros(3), np.zeros(3), K, lens.distortion)[0].ravel()
    assert (depth[int(y), int(x)], np.count_nonzero(depth)) == (5, 1)


def test_the_command_line_pairs_folders_and_never_drops_depth(detector, server, tmp_path, capsys):
    for folder in ("images", "depth"):
        (tmp_path / folder).mkdir()
    for name in "abc":
        Image.fromarray(photo()).save(tmp_path / f"images/{name}.png")
    Image.fromarray((cube() * 1000).astype(np.uint16)).save(tmp_path / "depth/a.png")
    np.save(tmp_path / "depth/b.npy", cube()[:100])
    command = ["detect", str(tmp_path / "images"), "--box=250,120,350,220", f"--url={server.url}"]
    command += [f"--depth={tmp_path / 'depth'}", "--format=json"]
    assert main([*command, "--depth-unit=mm"]) == 1
    out, err = capsys.readouterr()
    (found,) = json.loads(out)["detections"]
    assert_allclose(
        found["center"], detector.detect(photo(), boxes=[BOX], depth=cube()).center[0], 1e-5
    )
    assert "b.png: the depth is 640x100" in err
    assert "0 files named c" in err
    assert main(command) == 1
    assert "needs --depth-unit" in capsys.readouterr().err
