"""Lens distortion, against OpenCV."""

import cv2
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from detany3d import Boxes3D, Calibration
from detany3d.geometry.camera import project
from detany3d.models.pixels import undistort
from detany3d.viz.canvas import colour
from detany3d.viz.render import render
from tests.helpers import BOXES, POINTS, K, assert_same, photo

LENSES = [
    [-0.3686, 0.1928, 4e-4, 7e-4, -0.0628],  # KITTI's
    [0.1214, -1.0855, 1e-4, -5e-4, 2.9543],
    [-0.1, 0.05, -0.02, 0.029],
    [0.5, -2.7, 5e-4, -2e-4, 1.6, 0.38, -2.5, 1.5],
]
LENS = Calibration(K, LENSES[0])


def opencv_pixels(points, calibration):
    lens = calibration.intrinsics, calibration.distortion
    return cv2.projectPoints(np.asarray(points, float), np.zeros(3), np.zeros(3), *lens)[0][:, 0]


@pytest.mark.parametrize("distortion", LENSES)
def test_projection_is_opencvs_and_rays_undo_it(distortion):
    calibration = Calibration(K, distortion)
    camera = calibration.camera(640, 360)
    pixels = np.random.default_rng(0).uniform(0, 1, (500, 2)) * camera.size
    rays = camera.rays(pixels)
    assert_allclose(opencv_pixels(rays, calibration), pixels, atol=0.01)
    assert_allclose(project(K, 7 * rays, camera.distortion), pixels, atol=0.01)
    view = camera.straightened(9999)
    assert (np.abs(camera.carry(pixels, view) / view.size - 0.5) < 0.501).all()


def test_beyond_a_polynomials_fold_points_do_not_come_back_into_the_image():
    far = [[3.0, 0, 1]]
    assert opencv_pixels(far, Calibration(K, [-0.11, 0, 0, 0]))[0, 0] < 640
    assert project(K, np.array(far), Calibration(K, [-0.11, 0, 0, 0]).distortion)[0, 0] > 640


@pytest.mark.parametrize("distortion", LENSES)
def test_the_straightened_picture_is_opencvs(distortion):
    camera, rgb = Calibration(K, distortion).camera(640, 360), cv2.blur(photo(), (5, 5))
    view = camera.straightened(9999)
    # OpenCV counts from the middle of the first pixel, and we count from its corner.
    old, new = (one.intrinsics - np.outer([0.5, 0.5, 0], [0, 0, 1]) for one in (camera, view))
    maps = cv2.initUndistortRectifyMap(old, camera.distortion, None, new, view.size, cv2.CV_32FC1)
    expected = cv2.remap(rgb, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    found = undistort(rgb, camera, view, torch.device("cpu")).numpy()
    assert np.abs(found.astype(int) - expected).mean() < 0.5


def test_a_result_is_that_of_the_straightened_picture_in_the_users_pixels(detector, client):
    camera = LENS.camera(640, 360)
    view = camera.straightened(2 * detector.stages.side)
    straight = undistort(photo(), camera, view, detector.stages.device).cpu().numpy()
    points = [
        cv2.undistortPointsIter(
            np.array(one, float), K, LENS.distortion, None, view.intrinsics, (1, 200, 0)
        )[:, 0]
        for one in POINTS[:2]
    ]
    plain = detector.encode(straight, view.intrinsics)
    expected = detector.detect(plain, points=points, masks=True)
    scene = detector.encode(photo(), LENS)
    found = detector.detect(scene, boxes=BOXES[:2], points=POINTS[:2], masks=True)
    for name in ("center", "size", "rotation"):
        assert_allclose(getattr(found[2:], name), getattr(expected, name), 1e-4, 1e-4)
    assert found.box2d[:2].tolist() == BOXES[:2]
    assert (found.intrinsics == K).all()
    assert (found.distortion == LENS.distortion).all()

    y, x = np.mgrid[20:340:7, 20:620:7].reshape(2, -1)
    u, v = camera.carry(np.column_stack([x, y]) + 0.5, view).astype(int).T
    assert (found.masks[2:, y, x] == expected.masks[:, v, u]).mean() > 0.99
    assert np.isclose(detector.depth_map(scene)[y, x], detector.depth_map(plain)[v, u]).mean() > 0.9

    request = {"boxes": BOXES[:2], "points": POINTS[:2], "masks": True}
    assert_same(client.detect(client.encode(photo(), LENS), **request), found)
    assert_same(client.detect(photo(), intrinsics=LENS, **request), found)


def test_depth_is_in_the_users_pixels_too(either):
    depth = np.zeros((360, 640))
    depth[20:50, 20:50] = 5
    found = either.detect(photo(), intrinsics=LENS, depth=depth, boxes=[[20, 20, 50, 50]])
    assert found.scale_source.tolist() == ["depth"]


def test_drawn_edges_bend_with_the_lens():
    box = Boxes3D([[0, 0, 6]], [[6, 3, 1]], intrinsics=K, distortion=LENS.distortion)
    picture = np.asarray(render(np.zeros((480, 640, 3), np.uint8), box)).astype(int)
    painted = np.abs(picture - colour(0)).sum(axis=2) < 120
    for x, y in opencv_pixels(np.linspace(*box.corners[0, 2:4], 7), LENS).round().astype(int):
        assert painted[y - 1 : y + 2, x - 1 : x + 2].any()
