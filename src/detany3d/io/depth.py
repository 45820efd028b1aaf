"""Depth images and LiDAR sweeps in files."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detany3d.errors import InputError
from detany3d.geometry.sensors import parse_depth
from detany3d.io.images import image_bytes, read_values

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "kitti": 1 / 256}
SUFFIXES = frozenset({".png", ".tif", ".tiff", ".pgm", ".pfm", ".npy", ".bin"})


def parse_unit(unit: str | float) -> float:
    """Return the metres in one step of a depth image."""
    try:
        top, _, bottom = str(UNITS.get(str(unit).lower(), unit)).partition("/")
        metres = float(top) / float(bottom or 1)
    except (ValueError, ZeroDivisionError):
        metres = 0
    if not 0 < metres <= 1:
        raise InputError(
            f"the depth's unit must be {', '.join(UNITS)} (1/256 m), or the metres in one step, "
            f"as in 0.001 or 1/5000; got {unit!r}"
        )
    return metres


def read_depth(
    source: str | os.PathLike[str] | bytes | NDArray[Any], unit: str | float
) -> NDArray[np.float32]:
    """Return metres, with 0 for holes, from an array, a 16- or 32-bit image or a .npy file.

    `unit` is "m", "cm", "mm", "kitti" (1/256 m), or the metres in one step.
    """
    step = parse_unit(unit)
    values = source if isinstance(source, np.ndarray) else _load(image_bytes(source))
    values = values[..., 0] if values.ndim == 3 and values.shape[2] == 1 else values
    if values.ndim != 2 or values.dtype.kind not in "uif" or values.itemsize < 2:
        raise InputError(
            "a depth image needs one channel of 16 bits or more; "
            f"got {values.dtype} with shape {values.shape}, which may be a picture of one"
        )
    real = np.isfinite(values) & (values > 0)
    if values.dtype.kind != "f":
        real &= values != 2**16 - 1  # what sensors write when out of range
    return parse_depth(np.where(real, values.astype(np.float32) * np.float32(step), 0))


def read_sweep(path: Path) -> NDArray[np.float32]:
    """Return the rows of x, y, z and reflectance in one of KITTI's velodyne files."""
    data = image_bytes(path)
    if not data or len(data) % 16:
        raise InputError(f"{path} is not a KITTI sweep, which has 16 bytes per point")
    return np.frombuffer(data, "<f4").reshape(-1, 4)


def _load(data: bytes) -> NDArray[Any]:
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return read_values(data)
    try:
        return np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy reports damage with many types
        raise InputError(f"the depth's .npy file is damaged or holds objects: {error}") from None
