import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from detany3d import Boxes3D, InputError
from detany3d.geometry.boxes import orient, rotation_from_yaw
from detany3d.geometry.camera import project, unproject
from tests.helpers import K, assert_same, shared


def random_boxes(count=200, seed=0):
    rng = np.random.default_rng(seed)
    rotations = Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix()
    center, size = rng.uniform(-20, 20, (count, 3)), rng.uniform(0.1, 5, (count, 3))
    return Boxes3D(
        center, size, rotations, rng.random(count), label=[f"n{i}" for i in range(count)]
    )


def assert_same_corners(ours, theirs, limit=1e-9):
    gaps = np.linalg.norm(ours[..., :, None, :] - theirs[..., None, :, :], axis=-1)
    assert gaps.min(axis=-1).max() < limit


def test_matrix_quaternion_and_yaw_agree_on_a_box_turned_by_30_degrees():
    cos, sin = np.sqrt(3) / 2, 0.5
    box = Boxes3D([[1, 2, 10]], [[4, 1, 2]], [[[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]]])
    signs = ["---", "+--", "++-", "-+-", "--+", "+-+", "+++", "-++"]
    own = np.array([[float(c + "1") for c in corner] for corner in signs]) * (2, 0.5, 1)
    assert_allclose(box.corners[0, 6], [1 + 2 * cos + sin, 2.5, 10 - 2 * sin + cos])
    assert_allclose(box.yaw, np.radians(30))
    assert_allclose(box.quaternion[0], [np.cos(np.radians(15)), 0, np.sin(np.radians(15)), 0])
    for turn in (
        Rotation.from_quat(np.roll(box.quaternion[0], -1)),
        Rotation.from_euler("y", box.yaw[0]),
        Rotation.from_matrix(rotation_from_yaw(box.yaw[0])),
    ):
        assert_allclose(turn.apply(own) + box.center, box.corners[0])


def test_corners_are_those_of_real_omni3d_labels(annotations):
    objects = [o for o in annotations["annotations"] if o["valid3D"]]
    center, size, rotation, corners = (
        np.array([o[name] for o in objects])
        for name in ("center_cam", "dimensions", "R_cam", "bbox3D_cam")
    )
    assert_allclose(Boxes3D(center, size[:, ::-1], rotation).corners, corners, atol=1e-4)


def test_yaw_is_the_rotation_y_of_kittis_own_labels(kitti):
    lines = shared("native/kitti_object/label_2/000010.txt").read_text().splitlines()
    cars = kitti[2]
    boxes = Boxes3D([car["center_cam"] for car in cars], rotation=[car["R_cam"] for car in cars])
    assert_allclose(boxes.yaw, [float(lines[i].split()[14]) for i in (1, 3, 5)], atol=1e-5)


def test_orienting_keeps_the_corners_and_settles_the_half_turns():
    boxes, heading = random_boxes(), np.random.default_rng(1).normal(size=(200, 3))
    turned = dataclasses.replace(boxes, rotation=orient(boxes.rotation, heading))
    assert_same_corners(turned.corners, boxes.corners)
    assert_allclose(np.linalg.det(turned.rotation), 1)
    assert (turned.rotation[:, 1, 1] >= 0).all()
    assert (np.sum(turned.rotation[:, :, 0] * heading, axis=1) >= 0).all()


def test_projecting_undoes_unprojecting():
    rng = np.random.default_rng(0)
    pixels, depth = rng.uniform(0, 640, (100, 2)), rng.uniform(0.1, 100, 100)
    skewed = K + np.array([[0, 3, 0], [0, 0, 0], [0, 0, 0]])
    points = unproject(skewed, pixels, depth)
    assert_allclose(points[:, 2], depth)
    assert_allclose(project(skewed, points), pixels)


@pytest.mark.parametrize(
    ("index", "rows"),
    [(2, [2]), (-1, [4]), (slice(1, 4, 2), [1, 3]), ([4, 0], [4, 0]), (slice(0), []), ([], []),
     (np.arange(5) > 2, [3, 4])],
)  # fmt: skip
def test_selecting_rows(index, rows):
    boxes = dataclasses.replace(random_boxes(5), masks=np.eye(5)[:, None], model="m")
    part = boxes[index]
    assert (part.prompt.tolist(), part.model) == (rows, "m")
    assert part.label.tolist() == [f"n{row}" for row in rows]
    assert_allclose(part.corners, boxes.corners[rows])
    assert (part.masks == boxes.masks[rows]).all()


def test_rows_join_up_again():
    assert_same(Boxes3D.concatenate(list(random_boxes(5))), random_boxes(5), tolerance=0)


def test_the_empty_result_is_whole():
    empty = Boxes3D()
    assert not empty
    shapes = [
        x.shape for x in (empty.corners, empty.yaw, empty.quaternion, empty.box2d, empty.label)
    ]
    assert shapes == [(0, 8, 3), (0,), (0, 4), (0, 4), (0,)]


def test_results_are_immutable_and_their_arrays_parallel():
    center = np.zeros((1, 3))
    boxes = Boxes3D(center)
    center[0, 0] = 1
    assert boxes.center[0, 0] == 0
    with pytest.raises(ValueError, match="read-only"):
        boxes.center[0, 0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        boxes.model = "other"
    with pytest.raises(InputError, match=r"score must have shape \(1,\)"):
        Boxes3D(center, score=[1, 2])
