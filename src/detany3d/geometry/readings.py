"""Measured depth: finding an object's own readings, and moving its box to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detany3d.geometry.arrays import Floats
from detany3d.geometry.boxes import Boxes3D
from detany3d.geometry.camera import Camera
from detany3d.geometry.prompts import Prompts

_MOST_KEPT, _MOST_PER_OBJECT = 300_000, 1500
_FEWEST, _LEAST_WEIGHT = 4, 0.5  # readings on an object, and their nearness to its middle in all
_MARGIN = 0.25  # of a box's sides: the surroundings that tell background and occluders apart


@dataclass(frozen=True, eq=False)
class Readings:
    """Rows of x and y in pixels and of z in metres, in order of y."""

    rows: NDArray[np.float32]

    @staticmethod
    def of(depth: NDArray[np.float32], camera: Camera, view: Camera) -> "Readings":
        """Return the readings of `camera`'s depth image as `view` sees them."""
        index = np.flatnonzero((depth > 0) & (depth < np.inf))
        y, x = np.divmod(index[:: _stride(len(index), _MOST_KEPT, camera.width)], camera.width)
        rows = np.column_stack([camera.carry(np.column_stack([x, y]) + 0.5, view), depth[y, x]])
        return Readings(rows[np.argsort(rows[:, 1], kind="stable")].astype(np.float32, order="F"))

    def on_object(
        self,
        camera: Camera,
        box: Floats,
        points: Floats | None = None,
        belief: Callable[[Floats], Floats] | None = None,
    ) -> Floats | None:
        """Return the rows that lie on the object in a 2D box, or None if they are too few.

        They are the layer of depth that best fills the box's middle, or is nearest to `points`,
        and does not go on around the box. `belief` may weigh rows by what else is known.
        """
        if points is not None:
            box = np.hstack(
                [np.minimum(box[:2], points.min(0)), np.maximum(box[2:], points.max(0))]
            )
        sides = np.maximum(box[2:] - box[:2], 8.0)
        middle = (box[:2] + box[2:]) / 2
        # Below the box is what the object stands on, which is as far away as it is.
        rows = self._within(middle - (0.5 + _MARGIN) * sides, middle + sides * (0.5 + _MARGIN, 0.5))
        rows = rows[np.argsort(rows[:, 2], kind="stable")]
        inside = (np.abs(rows[:, :2] - middle) <= sides / 2).all(axis=1)
        around, rows = np.log(rows[~inside, 2]), rows[inside]
        if len(rows) < _FEWEST:
            return None
        anchors, spread = (middle[None], 0.3) if points is None else (points, 0.1)
        gaps = (((rows[:, None, :2] - anchors) / (spread * sides)) ** 2).sum(axis=2).min(axis=1)
        central = np.exp(-gaps / 2)
        weights = np.append(0, np.cumsum(central if belief is None else central * belief(rows)))
        # A thing is about as deep as it is large.
        reach = np.clip(0.3 * max(sides / camera.intrinsics.diagonal()[:2]), 0.02, 0.2)
        logs = np.log(rows[:, 2])
        first, last = np.searchsorted(logs, [logs - reach, logs + reach])
        outside = np.diff(np.searchsorted(around, [logs - reach, logs + reach]), axis=0)[0]
        merit = (weights[last] - weights[first]) * (1 - 0.8 * outside / (len(around) + 1))
        if points is None and belief is None:  # an occluder seldom reaches the box's sides
            merit *= _spans((rows[:, :2] - middle) / sides, first, last)
        best = np.argmax(merit)
        layer = slice(first[best], last[best])
        enough = len(rows[layer]) >= _FEWEST and central[layer].sum() >= _LEAST_WEIGHT
        return rows[layer] if enough else None

    def _within(self, low: Floats, high: Floats) -> Floats:
        first, last = np.searchsorted(self.rows[:, 1], np.array([low[1], high[1]], np.float32))
        x = self.rows[first:last, 0]
        index = first + np.flatnonzero((x >= low[0]) & (x <= high[0]))
        return self.rows[sample(index, _MOST_PER_OBJECT)].astype(np.float64)


def place(found: Boxes3D, prompts: Prompts, camera: Camera, readings: Readings) -> Boxes3D:
    """Slide boxes along their lines of sight until they meet their objects' readings."""
    center, sources = found.center.copy(), found.scale_source.tolist()
    for row, count in enumerate(prompts.points):
        if count:
            box = np.clip(found.box2d[row], 0, camera.size * 2)
            own = readings.on_object(camera, box, prompts.xy[row, :count])
        else:
            own = readings.on_object(camera, prompts.boxes[row])
        if own is not None:
            ray = center[row] / center[row, 2]
            to_surface = 1 / np.max(np.abs(ray @ found.rotation[row]) / (found.size[row] / 2))
            center[row], sources[row] = ray * (np.quantile(own[:, 2], 0.35) + to_surface), "depth"
    return replace(found, center=center, scale_source=np.array(sources))


def sample(rows: NDArray[Any], most: int) -> NDArray[Any]:
    """Return at most `most` rows, at irregular steps that no pattern is in step with."""
    if len(rows) <= most:
        return rows
    return rows[(np.arange(most) * (math.sqrt(5) - 1) / 2 % 1 * len(rows)).astype(int)]


def _spans(xy: Floats, first: NDArray[Any], last: NDArray[Any]) -> Floats:
    """Return the share of a unit square that each run of rows (N, 2) is spread over."""
    sums = np.cumsum(np.pad(np.stack([xy, xy**2]), ((0, 0), (1, 0), (0, 0))), axis=1)
    mean, square = (sums[:, last] - sums[:, first]) / (last - first)[:, None]
    return np.sqrt(12 * (square - mean**2).clip(0)).clip(0.2, 1).prod(axis=1)


def _stride(count: int, most: int, width: int) -> int:
    """Return a step that leaves at most `most` of `count`, and skips no column of a dense image."""
    step = max(1, -(-count // most))
    while math.gcd(step, width) > 1:
        step += 1
    return step
