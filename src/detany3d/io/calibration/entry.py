"""One camera of a calibration file, before it is chosen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from detany3d.errors import InputError
from detany3d.geometry.arrays import Floats
from detany3d.geometry.calibration import Calibration


class Entry(NamedTuple):
    """It is built only if chosen, so a refused lens does not spoil a file's other cameras."""

    build: Callable[[], Calibration]
    names: tuple[str, ...] = ()
    """The first is the file's own, and the second may help a reader to tell them apart."""
    size: tuple[int, int] | None = None
    rectified: bool | None = None
    default: bool = False


def from_projection(numbers: Any, **rest: Any) -> Calibration:
    """Return the rectified camera of a 3x4 projection matrix."""
    matrix = shaped(numbers, "the projection matrix", 3, 4)
    k = Calibration(matrix[:, :3]).intrinsics
    return Calibration(k, offset=np.linalg.solve(k, matrix[:, 3]), **rest)


def shaped(numbers: Any, name: str, *shape: int) -> Floats:
    """Return a file's numbers in this shape."""
    array = np.array(numbers, dtype=np.float64)
    if array.size != np.prod(shape):
        raise InputError(f"{name} has {array.size} numbers, and needs {np.prod(shape)}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite; got NaN or infinity")
    return array.reshape(shape)


def as_size(numbers: Any) -> tuple[int, int] | None:
    """Return a width and a height. Tools write zeros for an unknown one."""
    size = shaped(numbers, "the image size", 2)
    if (size != size.round()).any() or (size < 0).any():
        raise InputError(f"the image size must be whole pixels; got {size.tolist()}")
    return (int(size[0]), int(size[1])) if size.all() else None


def refuse_lens(model: str) -> InputError:
    """Return the error for a lens model other than OpenCV's radial and tangential one."""
    return InputError(
        f"the lens model {model[:40]!r} is not supported; rectify the images, and give the "
        "intrinsics of the rectified camera"
    )
