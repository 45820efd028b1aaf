"""The formats with a line per item: KITTI's and COLMAP's."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from detany3d.errors import InputError
from detany3d.geometry.arrays import Floats
from detany3d.geometry.calibration import Calibration
from detany3d.geometry.camera import pinhole
from detany3d.io.calibration.entry import Entry, as_size, from_projection, refuse_lens, shaped
from detany3d.io.text import parse_numbers

IS_KITTI = re.compile(r"(?m)^[^\S\n]*(P\d|P_rect_\d\d|K_\d\d)[^\S\n]*:?[^\S\n]+[-+\d]")
IS_COLMAP = re.compile(r"(?m)^[^\S\n]*\d+[^\S\n]+[A-Z][A-Z_]+[^\S\n]+\d")

_KITTI_LINE = re.compile(r"(?m)^[^\S\n]*([PKDSRT]\w*)[^\S\n]*:?(.*)")
# Per model: how many focal lengths and how many of OpenCV's coefficients it has.
_COLMAP_MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "FULL_OPENCV": (2, 8),
}


def kitti(text: str) -> list[Entry]:
    """Read the calibration of KITTI's object, tracking or raw data."""
    lines: dict[str, str] = {}
    for key, value in _KITTI_LINE.findall(text):
        if lines.setdefault(key, value).split() != value.split():
            raise InputError(f"it gives {key} twice, with different values")

    def numbers(key: str, *shape: int) -> Floats:
        if key not in lines:
            raise InputError(f"it has no {key}")
        return shaped(parse_numbers(lines[key]), key, *shape)

    def size(key: str) -> tuple[int, int] | None:
        return as_size(numbers(key, 2)) if key in lines else None

    def raw(n: str) -> Calibration:
        return Calibration(numbers(f"K_{n}", 3, 3), numbers(f"D_{n}", 5), size(f"S_{n}"))

    def rectified(key: str, image_size: tuple[int, int] | None) -> Calibration:
        camera = from_projection(numbers(key, 3, 4), size=image_size)
        for turn, lidar in (("R0_rect", "Tr_velo_to_cam"), ("R_rect", "Tr_velo_cam")):
            if turn in lines and lidar in lines:
                pose = np.vstack([numbers(turn, 3, 3) @ numbers(lidar, 3, 4), [0, 0, 0, 1]])
                pose[:3, 3] += camera.offset
                return replace(camera, lidar_to_camera=pose)
        return camera

    entries = []
    for key in lines:
        n = key[-1]
        aliases: tuple[str, ...] = (n, f"P_rect_0{n}", f"cam{n}")
        object_names, raw_names = (f"P{n}", f"image_{n}"), (f"0{n}", f"image_0{n}")
        if re.fullmatch(r"P\d", key):  # P2 is the camera that KITTI labels
            names = object_names + raw_names + aliases
            entries.append(Entry(partial(rectified, key, None), names, None, True, n == "2"))
            continue
        names = raw_names + object_names + aliases
        if re.fullmatch(r"P_rect_0\d", key):
            its = size(f"S_rect_0{n}")
            entries.append(Entry(partial(rectified, key, its), names, its, True))
        elif re.fullmatch(r"K_0\d", key):
            entries.append(Entry(partial(raw, f"0{n}"), names, size(f"S_0{n}"), False))
    return entries


def colmap(text: str) -> list[Entry]:
    """Read COLMAP's cameras.txt."""
    entries = []
    for line in text.splitlines():
        if len(words := line.partition("#")[0].split(maxsplit=2)) == 3:
            entries.append(Entry(partial(_colmap_camera, *words[1:]), (words[0],)))
        elif words:
            raise InputError(f"the line {line[:60]!r} is not a camera")
    return entries


def _colmap_camera(model: str, rest: str) -> Calibration:
    if model not in _COLMAP_MODELS:
        raise refuse_lens(model)
    focals, terms = _COLMAP_MODELS[model]
    numbers = shaped(parse_numbers(rest), f"the {model} camera", 4 + focals + terms)
    size, focal, centre, lens = np.split(numbers, np.cumsum([2, focals, 2]))
    matrix = pinhole(focal[0], focal[-1], *centre)
    return Calibration(matrix, np.pad(lens, (0, 8 - terms)), as_size(size))
