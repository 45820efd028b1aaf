"""The box that best explains a 2D box, a typical size and the depth of the visible side.

Many shapes and headings are tried at once. Each is placed so that its outline fills the 2D box,
which leaves only its scale open, and is weighed by how well all the evidence then agrees.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from detany3d.geometry.arrays import Floats
from detany3d.geometry.boxes import rotation_from_yaw
from detany3d.geometry.camera import Camera
from detany3d.geometry.readings import sample
from detany3d.models.lift.things import SIZES, SPREADS

_TRIALS, _POINTS = 1024, 48
_OUTLINE = 0.02  # how far a 2D box's sides are from the 3D box's outline, over its size
_BEYOND = 0.3  # how far an object goes on past the image's border, over its visible size
_RELIABLE = 0.2  # the spread below which depth prevails over a typical size
_MARGIN = 0.05  # between a box and the nearest of its object's points, over its radius

# Evenly spread draws, the same for every object, so that a result depends on nothing else.
_DRAWS = np.outer(np.arange(_TRIALS) + 0.5, np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])) % 1
_PICKS, _YAWS = _DRAWS[:, 0], np.pi * (_DRAWS[:, 1] - 0.5)
_STRETCHES = np.insert(ndtri(_DRAWS[:, 2:4].clip(0.01, 0.99)), 1, 0, axis=1)  # height is the unit
_REACHES = -np.log(_DRAWS[:, 4:].clip(0.01))
_UPRIGHT = rotation_from_yaw(_YAWS)
# Roads and rooms, and so most things in them, run along or across the line of sight.
_ALIGNED = np.log1p(6 * np.exp(8 * (np.cos(4 * _YAWS) - 1)))
_NEIGHBOURS = np.exp(3 * (np.cos(2 * (_YAWS - np.radians(np.arange(0, 180, 5))[:, None])) - 1))

# Per kind, with a last one for a thing of any size and shape. The footprint of a tall thing varies
# more than its height, as a walker's does.
_SIZES, _SPREADS = np.vstack([SIZES, np.ones(3)]), np.append(SPREADS, 3.0)
_IS_TALL = SIZES[:, 1] > 1.5 * SIZES[:, ::2].max(axis=1)
_SHAPE_SPREADS = np.append(np.maximum(0.6 * SPREADS + 0.05, 0.25 * _IS_TALL), 0.5)


class Surface(NamedTuple):
    """Points (N, 3) on an object's visible side."""

    points: Floats
    spread: float
    """The deviation of the logarithm of their common scale, or 0 if they were measured."""


class Fit(NamedTuple):
    """A row of `Boxes3D`."""

    center: Floats
    size: Floats
    rotation: Floats
    scale_source: str


def fit_box(camera: Camera, box: Floats, kinds: Floats, surface: Surface, level: Floats) -> Fit:
    """`kinds` weighs each of the things and then an unknown one. `level` turns boxes upright.

    Nothing here tells front from back, so the heading points right.
    """
    kind = np.searchsorted(np.cumsum(kinds), _PICKS * kinds.sum()).clip(max=len(SIZES))
    size = _SIZES[kind] * np.exp(_STRETCHES * _SHAPE_SPREADS[kind, None])
    rotation = level @ _UPRIGHT
    center, misfit = _fill(camera, box, size, rotation)
    growth, gaps = _meet(sample(surface.points, _POINTS), center, size, rotation)

    variance = _SPREADS[kind] ** 2 + surface.spread**2
    surprise = growth**2 / variance
    fitness = _ALIGNED - 5 * np.log1p((misfit / _OUTLINE) ** 2 / 9)
    fitness -= 2.5 * np.log1p(surprise / 4) + np.log(variance) / 2
    fitness -= (2 if surface.spread else 6) * np.log(gaps + 0.01)
    # Where depth and size disagree, one is simply wrong, and their mean would be too.
    fallback = (kind == len(SIZES)) | (surface.spread < _RELIABLE)
    trust = fallback + (_SPREADS[kind] ** 2 / variance - fallback) / (1 + surprise)
    scale = np.exp(growth * trust)[:, None]

    weights = np.exp(fitness - fitness.max())
    weights *= _NEIGHBOURS[np.argmax(_NEIGHBOURS**3 @ weights)]  # two headings' mean fits neither
    weights /= weights.sum()
    yaw, extents = (
        np.angle(weights @ np.exp(2j * _YAWS)) / 2,
        np.exp(weights @ np.log(size * scale)),
    )
    source = "depth" if not surface.spread else "size" if weights @ trust < 0.5 else "model"
    return Fit(weights @ (center * scale), extents, level @ rotation_from_yaw(yaw), source)


def _fill(camera: Camera, box: Floats, size: Floats, rotation: Floats) -> tuple[Floats, Floats]:
    """Return the centres at which solids best fill a 2D box, and by how much they miss it."""
    sides, outward = np.tile(np.maximum(box[2:] - box[:2], 1.0), 2), np.array([-1, -1, 1, 1])
    cut = (box - (0, 0, *camera.size)) * outward > -0.003 * max(camera.size)
    edges = np.tile(box[:2] + box[2:], 2) / 2 + outward * sides * (0.5 + cut * _BEYOND * _REACHES)
    # Each side is a plane through the camera, which the solid touches from within.
    k = camera.intrinsics
    normals = (edges[..., None] * k[2] - k[[0, 1, 0, 1]]) * (outward / sides)[:, None]
    reach = np.abs(normals @ rotation) @ size[..., None] / 2
    across = normals.transpose(0, 2, 1)
    center = np.linalg.solve(across @ normals, across @ reach)
    center[:, 2] = center[:, 2].clip(1e-3)
    misfit = np.linalg.norm(normals @ center - reach, axis=(1, 2)) / center[:, 2, 0]
    return center[..., 0], misfit


def _meet(points: Floats, center: Floats, size: Floats, rotation: Floats) -> tuple[Floats, Floats]:
    """Return the log scales that put the solids' faces before the points, and the gaps left."""
    rays = rotation.transpose(0, 2, 1) @ (points / points[:, 2:]).T  # (solid, axis, point)
    rays[np.abs(rays) < 1e-6] = 1e-6
    middle = np.einsum("nij,ni->nj", rotation, center)[..., None]
    entry = ((middle - np.copysign(size[..., None] / 2, rays)) / rays).max(axis=1) / center[:, 2:]
    radius = np.linalg.norm(size, axis=1, keepdims=True) / 2 / center[:, 2:]
    ratios = np.log(points[:, 2] / center[:, 2:] / entry.clip((1 - radius).clip(0.05), 1 + radius))
    nearest = np.sort(ratios, axis=1)[:, [len(points) // 20]]
    gaps = np.minimum(np.abs(ratios - nearest) / (2 * radius), 0.3).mean(axis=1)
    return (nearest - _MARGIN * radius)[:, 0], gaps
