"""From one object's mask to its box, by predicted depth and then by measured depth."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion

from detany3d.geometry.arrays import Floats
from detany3d.geometry.prompts import Prompts
from detany3d.geometry.readings import Readings
from detany3d.models.lift.fitting import Fit, Surface, fit_box
from detany3d.models.lift.survey import Survey

_SPOTS = np.outer(np.arange(256) + 0.5, np.sqrt([2, 3])) % 1


def lift_object(
    survey: Survey, prompt: Prompts, mask: NDArray[np.bool_], readings: Readings | None
) -> tuple[Fit, Floats]:
    """Return one prompt's 3D box and 2D box. All pixels are those of the survey's camera."""
    camera, is_box = survey.camera, prompt.is_box[0]
    mask = _confine(mask, prompt)
    ys, xs = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    outline = np.array([xs[0], ys[0], xs[-1] + 1, ys[-1] + 1])
    box = prompt.boxes[0] if is_box else outline.astype(np.float64)
    kinds, (scale, spread) = survey.kinds(str(prompt.labels[0]), box), survey.scale
    x, y = _interior(mask, outline).T
    points = camera.rays(np.column_stack([x, y]) + 0.5) * survey.depth[y, x, None] * scale
    fit = fit_box(camera, box, kinds, Surface(points, spread), survey.level)

    def masked(rows: Floats) -> NDArray[np.bool_]:
        x, y = np.clip(rows[:, :2].astype(int), 0, np.subtract(camera.size, 1)).T
        return mask[y, x]

    def belief(rows: Floats) -> Floats:
        expected = np.exp(-((np.log(rows[:, 2] / fit.center[2]) / 0.3) ** 2) / 2)
        return np.where(masked(rows), 1, 0.1) * (0.1 + expected)

    clicks = None if is_box else prompt.xy[0, : prompt.points[0]]
    if readings and (own := readings.on_object(camera, box, clicks, belief)) is not None:
        own = own[masked(own)] if masked(own).sum() >= 4 else own
        measured = Surface(camera.rays(own[:, :2]) * own[:, 2:], spread=0)
        fit = fit_box(camera, box, kinds, measured, survey.level)
    return fit, box


def _interior(mask: NDArray[np.bool_], outline: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return some of a mask's pixels. A depth network blurs its edge into the background."""
    window = mask[outline[1] : outline[3], outline[0] : outline[2]]
    core = binary_erosion(window, iterations=2)
    core = core if core.any() else window
    # Spots are chosen by position, so that a change in a few pixels leaves the rest alone.
    spots = (_SPOTS * core.shape[::-1]).astype(int)
    spots = spots[core[spots[:, 1], spots[:, 0]]]
    return outline[:2] + (spots if len(spots) >= 8 else np.argwhere(core)[:, ::-1])


def _confine(mask: NDArray[np.bool_], prompt: Prompts) -> NDArray[np.bool_]:
    """Keep a box's mask inside the box. Where nothing is left, use the prompt's own pixels."""
    low, high = prompt.xy[0].min(axis=0), prompt.xy[0].max(axis=0)
    left, top = np.minimum(low.astype(int), np.array(mask.shape[::-1]) - 1)
    region = np.zeros_like(mask)
    region[top : int(high[1]) + 1, left : int(high[0]) + 1] = True
    kept = mask & region if prompt.is_box[0] else mask
    return kept if kept.any() else region
