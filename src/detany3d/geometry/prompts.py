"""Box and point prompts, validated and packed into one pair of arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detany3d import limits
from detany3d.errors import InputError
from detany3d.geometry.arrays import Floats, as_rows
from detany3d.geometry.camera import Camera

_LEFT_OUT: Any = None
_PER_ROW = ("points", "labels", "index", "confidence")


@dataclass(frozen=True, eq=False)
class Prompts:
    """Prompts in an image's pixels, a row per object."""

    xy: Floats
    """(N, K, 2), K >= 2: a box's two corners or an object's points. The last fills the row."""
    points: NDArray[np.int32]
    """(N,): how many points the object has, or 0 for a box."""
    labels: NDArray[np.str_] = _LEFT_OUT
    """(N,): by default empty."""
    index: NDArray[np.int64] = _LEFT_OUT
    """(N,): the result's `prompt`, by default the row's own number."""
    confidence: Floats = _LEFT_OUT
    """(N,): the grounder's score, by default 1."""

    def __post_init__(self) -> None:
        if self.index is None:
            object.__setattr__(self, "index", np.arange(len(self)))
            object.__setattr__(self, "confidence", np.ones(len(self)))
        if self.labels is None:
            object.__setattr__(self, "labels", np.full(len(self), ""))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Prompts":
        chosen = [getattr(self, name)[rows] for name in _PER_ROW]
        return Prompts(self.xy[rows, : chosen[0].max(initial=2)], *chosen)

    @property
    def is_box(self) -> NDArray[np.bool_]:
        """(N,)"""
        return self.points == 0

    @property
    def boxes(self) -> Floats:
        """(N, 4): x1, y1, x2, y2. Meaningful where `is_box`."""
        return self.xy[:, :2].reshape(-1, 4)

    @staticmethod
    def parse(boxes: ArrayLike | None, points: Sequence[ArrayLike] | None) -> "Prompts":
        """Pack and validate a caller's prompts: the boxes, then a row per list of points."""
        layout = "boxes must be a list of [x1, y1, x2, y2]"
        corners = as_rows([] if boxes is None else boxes, 4, layout).reshape(-1, 2, 2)
        layout = "points must hold one list of [x, y] per object, as in [[[x, y]], [[x, y]]]"
        if points is not None and not hasattr(points, "__len__"):
            raise InputError(f"{layout}; got {type(points).__name__}")
        objects = [] if points is None else points
        check_prompt_count(len(corners) + len(objects))
        boxed = Prompts(corners, np.zeros(len(corners), dtype=np.int32))
        if not len(objects):
            return boxed.checked()
        lists = [as_rows(one, 2, layout) for one in objects]
        counts = np.array([len(one) for one in lists], dtype=np.int32)
        for index in np.flatnonzero((counts < 1) | (counts > limits.POINTS_PER_OBJECT)):
            raise InputError(
                f"prompt {len(corners) + index} has {counts[index]} points; "
                f"an object needs 1 to {limits.POINTS_PER_OBJECT}"
            )
        slots = np.arange(counts.max(initial=2))
        rows = np.array([one[np.minimum(slots, len(one) - 1)] for one in lists])
        pointed = Prompts(rows.reshape(-1, len(slots), 2), counts)
        joined = Prompts.concatenate([boxed, pointed])
        return Prompts(joined.xy, joined.points).checked()

    @staticmethod
    def concatenate(parts: Sequence["Prompts"]) -> "Prompts":
        """Join one or more sets of prompts."""
        if len(parts) == 1:
            return parts[0]
        slots = np.arange(max(part.xy.shape[1] for part in parts))
        rows = [part.xy[:, np.minimum(slots, part.xy.shape[1] - 1)] for part in parts]
        rest = (np.concatenate([getattr(part, name) for part in parts]) for name in _PER_ROW)
        return Prompts(np.concatenate(rows), *rest)

    def named(self, labels: Sequence[str] | None) -> "Prompts":
        """Add a caller's labels, which name every prompt, only the boxes, or none."""
        names = parse_names(labels, "labels", "label", limits.PROMPTS)
        if not names:
            return self
        if len(names) not in (len(self), self.is_box.sum()):
            raise InputError(f"got {len(names)} labels for {len(self)} prompts; give one for each")
        return replace(self, labels=np.array(names + [""] * (len(self) - len(names))))

    def checked(self) -> "Prompts":
        """Return these prompts if they make sense on an image of some size."""
        count, slots, _ = self.xy.shape
        check_prompt_count(count)
        fits = count == len(self) and 2 <= slots <= limits.POINTS_PER_OBJECT
        if not fits or ((self.points < 0) | (self.points > slots)).any():
            raise InputError("the prompts' coordinates do not match their point counts")
        self._refuse(~np.isfinite(self.xy).all(axis=(1, 2)), "is not finite")
        first, second = self.xy[:, 0], self.xy[:, 1]
        order = "it must be x1, y1, x2, y2 with x1 < x2 and y1 < y2"
        self._refuse(self.is_box & (second < first).any(axis=1), f"is inverted; {order}")
        self._refuse(self.is_box & (second == first).any(axis=1), f"is empty; {order}")
        return self

    def inside(self, width: int, height: int) -> "Prompts":
        """Clip boxes to an image. Refuse a box wholly outside it, and any point outside it."""
        clipped = np.clip(self.xy, 0, (width, height))
        lost = (clipped[:, 0] == clipped[:, 1]).any(axis=1)
        moved = (clipped != self.xy).any(axis=(1, 2))
        self._refuse(np.where(self.is_box, lost, moved), f"lies outside the {width}x{height} image")
        return replace(self, xy=clipped)

    def carry(self, camera: Camera, view: Camera) -> "Prompts":
        """Return the prompts on `camera`'s image as `view` sees them."""
        if view is camera:
            return self
        xy = camera.carry(self.xy, view)
        xy[self.is_box, :2] = camera.carry_boxes(self.boxes[self.is_box], view).reshape(-1, 2, 2)
        return replace(self, xy=np.clip(xy, 0, view.size))

    def _refuse(self, bad: NDArray[np.bool_], reason: str) -> None:
        for row in bad.nonzero()[0]:
            if self.is_box[row]:
                raise InputError(f"prompt {row}, the box {self.boxes[row].tolist()}, {reason}")
            points = self.xy[row, : self.points[row]].tolist()
            raise InputError(f"prompt {row}, a point of {points}, {reason}")


def parse_names(values: Sequence[str] | None, argument: str, noun: str, most: int) -> list[str]:
    """Return a caller's labels or phrases. Errors call them `argument`, and each a `noun`."""
    if isinstance(values, str | bytes) or not (values is None or hasattr(values, "__len__")):
        raise InputError(f'{argument} must be a list of strings, as in ["car"]')
    if values is not None and len(values) > most:
        raise InputError(f"got {len(values)} {noun}s; the limit is {most} per request")
    names = [] if values is None else list(values)
    for index, name in enumerate(names):
        if not isinstance(name, str):
            raise InputError(f"{noun} {index} must be a string; got {type(name).__name__}")
        if len(name) > limits.LABEL_CHARACTERS:
            raise InputError(f"{noun} {index} is over {limits.LABEL_CHARACTERS} characters long")
        if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in name):
            raise InputError(f"{noun} {index} is not valid text")
    return names


def check_prompt_count(count: int) -> None:
    """Refuse more prompts than one request may hold."""
    if count > limits.PROMPTS:
        raise InputError(f"got {count} prompts; the limit is {limits.PROMPTS} per request")
