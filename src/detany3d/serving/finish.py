"""The ensemble's last step: the outputs that follow from the others. It runs only if asked for."""

from detany3d import protocol
from detany3d.geometry.boxes import Boxes3D
from detany3d.serving.backend import PythonModel


class Model(PythonModel):
    """Spares clients in other languages the box geometry."""

    def answer(self, inputs: protocol.Tensors) -> protocol.Tensors:
        solids = inputs["SOLIDS"]
        boxes = Boxes3D(solids[:, 0], solids[:, 1], solids[:, 2:])
        labels = inputs["PROMPT_LABELS"][inputs["ROW_PROMPTS"]]
        return protocol.pack(CORNERS=boxes.corners, YAW=boxes.yaw, LABEL=labels)
