"""OpenCV's lens model, on the plane z = 1. Its coefficients are k1, k2, p1, p2, k3, k4, k5, k6."""

from functools import lru_cache

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import ArrayLike

from detany3d.errors import InputError
from detany3d.geometry.arrays import Floats, as_rows

COEFFICIENTS = 8
_RADII = np.tan(np.radians(np.linspace(0, 80, 8192)))
_ROUNDS = 20


def parse_distortion(values: ArrayLike | None) -> Floats:
    """Return all eight coefficients, from OpenCV's first 4, 5 or 8, or from none."""
    layout = "distortion must be OpenCV's k1, k2, p1, p2[, k3[, k4, k5, k6]]"
    column: ArrayLike = (
        [] if values is None else np.reshape(np.array(values, dtype=object), (-1, 1))
    )
    given = as_rows(column, 1, layout)[:, 0]
    if len(given) not in (0, 4, 5, 8, 12, 14) or not np.isfinite(given).all():
        raise InputError(f"{layout}, all finite; got {given[:16].tolist()}")
    if given[COEFFICIENTS:].any():
        raise InputError(f"the thin prism and tilted lens models are not supported; {layout}")
    if np.abs(given[2:4]).max(initial=0) > 0.2 or np.abs(given).max(initial=0) > 1e6:
        raise InputError(f"no lens has the coefficients {given.tolist()}; {layout}")
    return np.append(given, np.zeros(COEFFICIENTS))[:COEFFICIENTS] + 0.0  # no -0.0


def bend(xy: Floats, distortion: Floats) -> Floats:
    """Return where the lens puts points (..., 2)."""
    radius = np.linalg.norm(xy, axis=-1, keepdims=True)
    xy = xy * np.minimum(1, _profile(*distortion)[0][-1] / np.maximum(radius, 1e-12))
    return xy * _gain((xy**2).sum(-1, keepdims=True), distortion) + _tangential(xy, distortion)


def straighten(xy: Floats, distortion: Floats) -> Floats:
    """Undo `bend`. Where a fitted polynomial folds back, points stop at the fold."""
    radii, bent = _profile(*distortion)
    guess = 0 * xy
    for _ in range(_ROUNDS if distortion[2:4].any() else 1):
        radial = xy - _tangential(guess, distortion)
        radius = np.maximum(np.linalg.norm(radial, axis=-1, keepdims=True), 1e-12)
        guess = radial * np.interp(radius, bent, radii) / radius
    return guess


@lru_cache(64)
def _profile(*distortion: float) -> tuple[Floats, Floats]:
    """Return radii before and after the lens, as far as both grow."""
    bent = _RADII * _gain(_RADII**2, np.array(distortion))
    count = 1 + np.append(np.diff(bent) > 0, False).argmin()
    return _RADII[:count], bent[:count]


def _gain(squared: Floats, distortion: Floats) -> Floats:
    return polyval(squared, [1, *distortion[[0, 1, 4]]]) / polyval(squared, [1, *distortion[5:]])


def _tangential(xy: Floats, distortion: Floats) -> Floats:
    p = distortion[[3, 2]]
    return 2 * xy * (xy @ p)[..., None] + (xy**2).sum(-1, keepdims=True) * p
