"""Everything between validated inputs and results, for both models, in process and in Triton."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detany3d.api import Scene
from detany3d.errors import InputError, ModelError
from detany3d.geometry.arrays import Floats
from detany3d.geometry.boxes import Boxes3D
from detany3d.geometry.camera import Camera, from_focal_35mm
from detany3d.geometry.query import Query
from detany3d.geometry.readings import Readings
from detany3d.geometry.sensors import Sensors
from detany3d.io.images import ImageLike, focal_35mm, image_bytes
from detany3d.models.grounder.grounder import Look
from detany3d.models.pixels import Pixels, Warp, thumbnail, undistort
from detany3d.models.stages import Features, Stages
from detany3d.runtimes.jpeg import ImageReader

Ground = Callable[[Look, Sequence[str], float | None], tuple[Look, Floats]]
"""A `Grounder`, or a way to reach one."""

_PICTURE_SIDE = 1600  # of the pixels that a scene keeps for text


@dataclass(eq=False)
class _ForText:
    look: dict[str, Any]


@dataclass(frozen=True, eq=False)
class EncodedScene(Scene):
    """A scene whose features are in this process."""

    view: Camera = field(repr=False)
    """The camera whose image the model saw: `camera` itself, unless that has distortion."""
    features: Features = field(repr=False)
    readings: Readings | None = field(repr=False)
    for_text: _ForText = field(repr=False)
    owner: object = field(repr=False)
    """The `token` of the pipeline whose weights, device and precision the features fit."""

    @property
    def nbytes(self) -> int:
        """The memory that it takes, which its first text query may change."""
        kept = [*self.for_text.look.values(), *([self.readings.rows] if self.readings else [])]
        features = sum(x.untyped_storage().nbytes() for x in self.features.values())
        return features + sum(x.nbytes for x in kept)


class Prepared(NamedTuple):
    """An image that is ready for the encoder."""

    inputs: tuple[Tensor, Tensor]
    size: tuple[int, int]
    cameras: tuple[Camera, Camera] | None
    """The given camera and its view."""
    exif_focal: float | None
    depth: NDArray[np.float32] | None
    picture: Pixels


class Pipeline:
    """Runs a model's two stages. `encoder` stands in for the first when it lives elsewhere."""

    def __init__(
        self,
        stages: Stages,
        grounder: Ground,
        encoder: Callable[[Tensor, Tensor], Features] | None = None,
    ) -> None:
        self.stages, self.token, self.batch = stages, object(), stages.batch
        self._read = ImageReader(stages.device)
        self._grounder, self._encoder = grounder, encoder or stages.encode

    @torch.inference_mode()
    def prepare(self, image: ImageLike, sensors: Sensors) -> Prepared:
        """Decode, straighten and resize an image."""
        if isinstance(image, str | os.PathLike):  # its pixels and its EXIF share one read
            image = image_bytes(image)
        rgb, device = self._read(image), self.stages.device
        size, picture = (rgb.shape[1], rgb.shape[0]), thumbnail(rgb, _PICTURE_SIDE, device)
        if camera := sensors.camera(*size):
            view = camera.straightened(2 * self.stages.side)
            rgb = rgb if view is camera else undistort(rgb, camera, view, device)
            cameras, matrix, focal = (camera, view), view.intrinsics, None
        else:
            cameras, matrix, focal = None, None, focal_35mm(image)
        pixels, given = self.stages.prepare(rgb, matrix)
        return Prepared((pixels[None], given[None]), size, cameras, focal, sensors.depth, picture)

    @torch.inference_mode()
    def encode(self, prepared: Prepared) -> EncodedScene:
        """Run the heavy stage."""
        features, size = self._encoder(*prepared.inputs), prepared.size
        if prepared.cameras:
            camera, view = prepared.cameras
        else:
            camera = self.stages.estimate_camera(features, *size)
            if camera.source == "assumed" and prepared.exif_focal:
                camera = from_focal_35mm(prepared.exif_focal, *size)
            self._check_finite(camera.intrinsics)
            view = camera
        readings = None if prepared.depth is None else Readings.of(prepared.depth, camera, view)
        for_text = _ForText({"picture": prepared.picture})
        return EncodedScene(
            camera, self.stages.name, view, features, readings, for_text, self.token
        )

    def ground(self, scene: EncodedScene, query: Query) -> Query:
        """Return a query that is clipped to the scene, with box prompts in place of its text."""
        kept = scene.for_text.look.items()
        look = {name: x.cpu().numpy() if isinstance(x, Tensor) else x for name, x in kept}
        scene.for_text.look, matches = self._grounder(look, query.text, query.threshold)
        return query.with_matches(matches, scene.width, scene.height)

    @torch.inference_mode()
    def interpret(self, scene: EncodedScene, query: Query) -> Boxes3D:
        """Answer the box and point prompts of a query that is clipped to the scene."""
        camera, prompts = scene.camera, query.prompts
        if query.rescale_focal and camera.source != "given":
            raise InputError("rescale_focal needs the camera's intrinsics")
        parts = [
            self._interpret_batch(scene, replace(query, prompts=prompts[i : i + self.batch]))
            for i in range(0, len(prompts), self.batch)
        ]
        nothing = np.zeros((0, camera.height, camera.width), np.bool_) if query.masks else None
        found = Boxes3D.concatenate(parts or [Boxes3D(masks=nothing)])
        self._check_finite(found.center, found.size, found.rotation, found.score)
        estimated = np.clip(scene.view.carry_boxes(found.box2d, camera), 0, camera.size * 2)
        return replace(
            found,
            score=found.score * prompts.confidence,
            label=prompts.labels,
            prompt=prompts.index,
            box2d=np.where(prompts.is_box[:, None], prompts.boxes, estimated),
            intrinsics=camera.intrinsics,
            intrinsics_source=camera.source,
            distortion=camera.distortion,
            model=scene.model,
        )

    @torch.inference_mode()
    def depth_map(self, scene: EncodedScene) -> NDArray[np.float32]:
        """Return metres along z at the image's size."""
        metres = self.stages.depth_map(scene.features, scene.view).cpu()
        if scene.view is not scene.camera:
            metres = Warp(scene.view, scene.camera).nearest(metres)
        self._check_finite(metres.numpy())
        return metres.numpy()

    def _interpret_batch(self, scene: EncodedScene, query: Query) -> Boxes3D:
        camera, view = scene.camera, scene.view
        if view is camera:
            return self.stages.interpret(scene.features, view, query, scene.readings)
        query = replace(query, prompts=query.prompts.carry(camera, view))
        found = self.stages.interpret(scene.features, view, query, scene.readings)
        if found.masks is None:
            return found
        warp = Warp(view, camera)
        masks = [warp.nearest(torch.tensor(mask)).numpy() for mask in found.masks]
        return replace(found, masks=np.stack(masks))

    def _check_finite(self, *arrays: Floats | NDArray[np.float32]) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise ModelError(
                f"{self.stages.name} computed values that are not finite; its weights are damaged "
                "or overflow 16 bits, which the precision bf16 or fp32 would avoid"
            )
