"""What `lift` makes of a whole picture: the things in it, its true scale and which way is down."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from detany3d.geometry.arrays import Floats
from detany3d.geometry.camera import Camera
from detany3d.geometry.rectangles import overlaps
from detany3d.models.grounder.grounder import best_matches
from detany3d.models.lift.things import SIZES, SPREADS, thing_of

_SURE = 0.3  # the score from which a recognised thing corrects the depth map
_UNKNOWN = 0.01  # the score that a name has to beat
_LEAST_OVERLAP = 0.35
# The deviation of the log of predicted depth: of the whole map, and of one object beside that.
_OUTDOORS, _INDOORS = (0.6, 0.35), (0.12, 0.08)
# The network's indoor maps end at this many metres. It also gives them for some streets.
_ROOM, _ROOM_ERROR = 10.0, math.log(1.8)
_LEAST_TILT = math.radians(9)  # predicted depth tilts a level floor by less than this


class Survey:
    """`boxes` (N, 4) are shares of the picture, and `scores` (N, things) say what each may be."""

    def __init__(
        self,
        camera: Camera,
        depth: NDArray[np.float32],
        boxes: NDArray[np.float32],
        scores: NDArray[np.float32],
    ) -> None:
        """The depth map is on `camera`'s pixels."""
        self.camera, self.depth, self._boxes, self._scores = camera, depth, boxes, scores

    def kinds(self, label: str, box: Floats) -> Floats:
        """Return how likely a box is to hold each of the things, and then an unknown one."""
        if (thing := thing_of(label)) is not None:
            return np.eye(1, len(SIZES) + 1, thing)[0]
        shares = overlaps(box / (self.camera.size * 2), self._boxes) - _LEAST_OVERLAP
        best = (np.sqrt(shares.clip(0) / (1 - _LEAST_OVERLAP))[:, None] * self._scores).max(axis=0)
        return np.append(best, _UNKNOWN) ** 6  # scores are much flatter than probabilities

    @cached_property
    def scale(self) -> tuple[float, float]:
        """The factor that takes the depth map to recognised things' sizes, and its log's spread."""
        rows = best_matches([(self._boxes, self._scores)], _SURE)
        rows = rows[(rows[:, 1] > 0.01) & (rows[:, 3] < 0.99)]  # whose whole height shows
        kind, corners = rows[:, 5].astype(int), rows[:, :4].reshape(-1, 2, 2) * self.camera.size
        top, bottom = self.camera.rays(corners)[..., 1].T
        height, across = SIZES[kind, 1], SIZES[kind][:, ::2].mean(axis=1)
        slope = top.clip(0) - bottom.clip(max=0)  # from above or below, a face adds to the height
        distance = (height + slope * across / 2) / (bottom - top)
        steps = np.array([0.35, 0.5, 0.65])[:, None, None]
        xs, ys = (corners[:, 0] + steps * np.diff(corners, axis=1)[:, 0]).astype(int).T
        seen = np.median(self.depth[ys[:, :, None], xs[:, None]].reshape(-1, 9), axis=1)
        variances = SPREADS[kind] ** 2 + 0.15**2 + (0.1 * across / height) ** 2
        ratios, weights = np.append(np.log(distance / seen), 0), 1 / variances
        for overall, beside in (_OUTDOORS, _INDOORS):
            order, all_weights = np.argsort(ratios), np.append(weights, overall**-2)
            half = np.searchsorted(np.cumsum(all_weights[order]), all_weights.sum() / 2)
            median, spread = ratios[order[half]], math.hypot(beside, all_weights.sum() ** -0.5)
            if self.depth.max() > _ROOM or abs(median) > _ROOM_ERROR:
                break
        return math.exp(median), spread

    @cached_property
    def level(self) -> Floats:
        """The rotation that stands a box on the floor, which is the commonest plane near level."""
        step = max(self.depth.shape) // 64
        ys, xs = np.mgrid[0 : self.camera.height : step, 0 : self.camera.width : step]
        points = self.camera.rays(np.stack([xs, ys], axis=-1) + 0.5) * self.depth[ys, xs, None]
        corner = points[:-1, :-1]
        normals = np.cross(points[:-1, 1:] - corner, points[1:, :-1] - corner).reshape(-1, 3)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
        down = np.array([0, 1.0, 0])
        for width in (0.5, 0.3, 0.2, 0.15, 0.1, 0.1):
            down = np.exp((normals @ down - 1) / width**2) @ normals + (0, 3, 0)
            down /= np.linalg.norm(down)
        if not 0.5 < down[1] < math.cos(_LEAST_TILT):
            return np.eye(3)
        right = np.cross(down, (0, 0, 1)) / np.hypot(*down[:2])
        return np.column_stack([right, down, np.cross(right, down)])
