"""What may come with an image: its camera's calibration, and measured depth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detany3d import limits
from detany3d.errors import InputError
from detany3d.geometry.arrays import as_pose
from detany3d.geometry.calibration import Calibration, Intrinsics
from detany3d.geometry.camera import Camera, project

_FARTHEST_MEDIAN = 400.0  # metres; more is a mistaken unit
_SAMPLES = 20_000


@dataclass(frozen=True, eq=False)
class Sensors:
    """Either may be absent."""

    calibration: Calibration | None = None
    depth: NDArray[np.float32] | None = None
    """(height, width): metres along z. What is not positive and finite is a hole."""

    @staticmethod
    def parse(intrinsics: Intrinsics | None, depth: ArrayLike | None) -> "Sensors":
        """Validate what a caller gave."""
        calibration = None if intrinsics is None else Calibration.of(intrinsics)
        return Sensors(calibration, None if depth is None else parse_depth(depth))

    def camera(self, width: int, height: int) -> Camera | None:
        """Return an image's given camera, refusing what cannot belong to one of this size."""
        if self.depth is not None and self.depth.shape != (height, width):
            rows, columns = self.depth.shape
            raise InputError(
                f"the depth is {columns}x{rows}, and must have the upright image's size, "
                f"{width}x{height}"
            )
        return self.calibration.camera(width, height) if self.calibration else None


def parse_depth(values: ArrayLike) -> NDArray[np.float32]:
    """Return a caller's depth image, refusing one that may not be in metres."""
    advice = "detany3d.read_depth(source, unit) converts files and other units"
    try:
        depth = np.asarray(values)
    except (TypeError, ValueError):
        raise InputError(f"depth must be an array of metres; {advice}") from None
    if depth.dtype.kind != "f" or depth.ndim != 2 or not 0 < depth.size <= limits.IMAGE_PIXELS:
        raise InputError(
            "depth must be floating-point metres with shape (height, width); "
            f"got {depth.dtype} with shape {depth.shape}; {advice}"
        )
    sample = depth.flat[:: depth.size // _SAMPLES | 1]
    sample = sample[np.isfinite(sample) & (sample > 0)]
    if len(sample) and (median := np.median(sample)) > _FARTHEST_MEDIAN:
        raise InputError(f"the depth's median is {median:,.0f} metres; its unit must be another")
    return depth.astype(np.float32, copy=False)


def project_lidar(
    points: ArrayLike,
    intrinsics: Intrinsics,
    size: tuple[int, int],
    lidar_to_camera: ArrayLike | None = None,
) -> NDArray[np.float32]:
    """Return a sweep (N, 3 or more) as a depth image of this width and height, with 0 for holes.

    `lidar_to_camera` is 4x4, and by default the calibration's. The nearest point wins a pixel.
    """
    calibration, cloud = Calibration.of(intrinsics), np.asarray(points)
    if cloud.ndim != 2 or cloud.shape[1] < 3 or cloud.dtype.kind not in "fiu":
        raise InputError(f"a sweep must have a row of x, y, z per point; got shape {cloud.shape}")
    lidar_to_camera = calibration.lidar_to_camera if lidar_to_camera is None else lidar_to_camera
    if lidar_to_camera is None:
        raise InputError("the calibration does not say where the LiDAR is; give lidar_to_camera")
    pose, camera = as_pose(lidar_to_camera), calibration.camera(*size)
    cloud = cloud[np.isfinite(cloud[:, :3]).all(axis=1), :3] @ pose[:3, :3].T + pose[:3, 3]
    cloud, view = cloud[cloud[:, 2] > 0], camera.straightened(max(size))
    # A lens's polynomial holds only inside its image, so the rest goes first.
    for one in dict.fromkeys([view, camera]):
        pixels = project(one.intrinsics, cloud, one.distortion)
        seen = ((pixels >= 0) & (pixels < one.size)).all(axis=1)
        cloud, pixels = cloud[seen], pixels[seen]
    depth = np.full(size[::-1], np.inf, np.float32)
    np.minimum.at(depth, tuple(pixels.astype(int).T[::-1]), cloud[:, 2].astype(np.float32))
    depth[np.isinf(depth)] = 0
    return depth
