"""`Calibration`, what is known of a camera before any image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from detany3d.errors import InputError
from detany3d.geometry.arrays import Floats
from detany3d.geometry.camera import Camera, check_intrinsics, parse_intrinsics
from detany3d.geometry.lens import parse_distortion

_LEFT_OUT: Any = None


@dataclass(frozen=True, eq=False)
class Calibration:
    """It goes wherever a matrix of intrinsics does."""

    intrinsics: Floats
    """(3, 3), in pixels."""
    distortion: Floats = _LEFT_OUT
    """(8,): OpenCV's k1, k2, p1, p2, k3, k4, k5, k6. The first four or five are enough."""
    size: tuple[int, int] | None = None
    """The width and height that it was made for. Images of another size are refused."""
    offset: Floats = _LEFT_OUT
    """(3,): where KITTI's reference camera, whose frame its labels use, is in this one's frame."""
    pose: Floats | None = None
    """(4, 4): from this camera's frame to the vehicle's."""
    lidar_to_camera: Floats | None = None
    """(4, 4)"""

    def __post_init__(self) -> None:
        object.__setattr__(self, "intrinsics", parse_intrinsics(self.intrinsics))
        object.__setattr__(self, "distortion", parse_distortion(self.distortion))
        offset = np.zeros(3) if self.offset is None else np.array(self.offset, dtype=np.float64)
        object.__setattr__(self, "offset", offset)

    @staticmethod
    def of(intrinsics: "Intrinsics") -> "Calibration":
        """Return a calibration as it is, and a matrix as one."""
        given: Any = intrinsics
        return given if isinstance(given, Calibration) else Calibration(given)

    def camera(self, width: int, height: int) -> Camera:
        """Return the camera of an image, refusing a size that this cannot belong to."""
        if self.size is not None and tuple(self.size) != (width, height):
            raise InputError(
                f"the calibration is for another image size: {self.size[0]}x{self.size[1]}, "
                f"and this image is {width}x{height}"
            )
        check_intrinsics(self.intrinsics, width, height)
        camera = Camera(width, height, self.intrinsics, "given", self.distortion)
        if self.distortion.any():
            sides = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]]) * camera.size
            view = camera.straightened(max(camera.size))
            if np.abs(view.carry(camera.carry(sides, view), camera) - sides).max() > 0.1 * width:
                raise InputError(
                    f"the distortion {self.distortion.tolist()} cannot be undone across this "
                    "image; it may be a fisheye's, or in another order than OpenCV's"
                )
        return camera


Intrinsics = ArrayLike | Calibration
