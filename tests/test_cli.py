"""`detany3d detect` and its pictures."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from detany3d import Boxes3D
from detany3d.cli.main import main
from detany3d.geometry.boxes import rotation_from_yaw
from detany3d.geometry.camera import project
from detany3d.viz.canvas import colour
from detany3d.viz.render import render
from tests.helpers import BOXES, POINTS, K, photo


@pytest.fixture
def detect(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(photo()).save("a.png")

    def run(*arguments):
        remote = any(argument.startswith("--url") for argument in arguments)
        model = [] if remote else [f"--model={tiny}", "--precision=fp32"]
        return main(["detect", *arguments, *model]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("remote", [False, True])
def test_json_holds_the_librarys_result(detect, detector, request, remote):
    where = [f"--url={request.getfixturevalue('server').url}"] if remote else []
    prompts = [
        "--point",
        "50,60,70,90,100.5,30",
        "--box",
        "-20,100,90,400",
        "--label",
        "a",
        "--label",
        "b",
    ]
    status, out, _ = detect(
        "a.png", *prompts, "--intrinsics=500,520,300.5,170.25", "--format=json", *where
    )
    expected = detector.detect(photo(), intrinsics=K, boxes=BOXES[2:], points=POINTS[1:2])
    record = json.loads(out)
    assert (status, record["image"], record["model"]) == (0, "a.png", detector.model)
    assert (record["intrinsics"], record["intrinsics_source"]) == (K.tolist(), "given")
    assert [(one["label"], one["scale_source"]) for one in record["detections"]] == [
        ("a", "model"),
        ("b", "model"),
    ]
    for name in ("center", "size", "rotation", "corners", "yaw", "score", "prompt", "box2d"):
        assert_allclose([one[name] for one in record["detections"]], getattr(expected, name))


def test_the_table_warns_of_a_guessed_camera_and_keeps_labels_as_text(detect, detector):
    _, out, _ = detect("a.png", "--box=10,20,200,180", "--label=a\x1b[2J\nb")
    assert f"{detector.detect(photo(), boxes=BOXES[:1]).distance[0]:.2f}" in out
    assert "intrinsics predicted" in out
    assert "may be far off" in out
    assert "UNTRAINED" in out
    assert r"a\x1b[2J\nb" in out
    assert "far off" not in detect("a.png", "--intrinsics=500,500,320,180")[1]


def test_a_folder_runs_past_a_bad_file(detect, tmp_path):
    (tmp_path / "b.jpg").write_text("not a photo")
    (tmp_path / "notes.txt").write_text("not listed")
    Image.fromarray(photo(1)).save("c.JPG")
    status, out, err = detect(".", "--box=1,1,50,50", "--format=json", "--render=drawn")
    assert status == 1
    assert [json.loads(line)["image"] for line in out.splitlines()] == ["a.png", "c.JPG"]
    assert err.startswith("detany3d: b.jpg: the data is not an image")
    assert sorted(p.name for p in (tmp_path / "drawn").iterdir()) == ["a.boxes.png", "c.boxes.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--box=1,2,3"], "--box takes x1,y1,x2,y2"),
        (["--box=1,2,3,x"], "'x' is not a number"),
        (["--point=1,2,3"], "--point takes x,y"),
        (["--box=9,9,1,1"], "inverted"),
        (["--point=900,1"], "outside"),
        (["--intrinsics=0,0,1,1"], "positive focal"),
        (["--render=a.png"], "over an input"),
        (["--render=picture"], "must end in .png"),
        (["a.jpg", "--render=drawn"], "another picture"),
        (["--url=localhost:1", "--model=lift"], "the server decides"),
    ],
)
def test_mistakes_give_one_line(detect, arguments, message):
    status, out, err = detect("a.png", *arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err


def drawn(center, yaw=0.0):
    box = Boxes3D([center], [[4, 1.5, 2]], [rotation_from_yaw(yaw)], label=["car"], intrinsics=K)
    picture = np.asarray(render(np.zeros((480, 640, 3), np.uint8), box)).astype(int)
    return box, np.abs(picture - colour(0)).sum(axis=2) < 120


def test_the_picture_shows_the_box_where_the_camera_sees_it():
    box, painted = drawn([2, 1, 12], yaw=0.5)
    for x, y in project(K, box.corners[0]).round().astype(int):
        assert painted[y - 1 : y + 2, x - 1 : x + 2].any()
    assert not painted[:, :250].any()


@pytest.mark.parametrize("side", [-1, 1])
def test_the_view_from_above_has_x_to_the_right_and_the_far_side_up(side):
    rows, columns = np.nonzero(drawn([5 * side, 1, 20])[1][:480, 640:])
    assert (np.sign(columns - 240) == side).all()
    assert rows.max() < 240
    assert np.ptp(columns) > 2 * np.ptp(rows)  # its length and its heading lie along x


def test_boxes_behind_the_camera_are_cut_off_and_not_mirrored():
    assert not drawn([0, 0, -10])[1][:, :640].any()
    painted = drawn([2, 1, 1], yaw=np.pi / 2)[1]
    assert painted[:, 300:640].any()
    assert not painted[:, :300].any()


@pytest.mark.parametrize("size", [(1, 1), (4000, 130), (130, 4000)])
def test_an_empty_result_draws_on_any_image(size):
    picture = render(np.full((size[1], size[0], 3), 255, np.uint8), Boxes3D(intrinsics=K))
    assert max(picture.size) < 3000
    assert np.asarray(picture)[picture.height // 2 - 26, 0].tolist() == [255, 255, 255]
