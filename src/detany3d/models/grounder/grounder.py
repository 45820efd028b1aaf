"""Any supported detector behind one function, loaded on first use."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detany3d.errors import DownloadError, ModelError
from detany3d.geometry.arrays import Floats
from detany3d.geometry.rectangles import suppress
from detany3d.models.grounder.grounding_dino import GroundingDino
from detany3d.models.grounder.owl import Owl

Detector2D = Owl | GroundingDino
Look = dict[str, NDArray[Any]]
"""What a scene keeps for text: a `picture` at first, and then what the grounder makes of it."""

_FAMILIES: dict[str, type[Detector2D]] = {
    "owlvit": Owl,
    "owlv2": Owl,
    "grounding-dino": GroundingDino,
}
_SAME_PHRASE_IOU, _OTHER_PHRASE_IOU = 0.5, 0.7  # above these, two boxes are one object


class Grounder:
    """Threads may share it, and take turns."""

    def __init__(self, open_detector: Callable[[], Detector2D]) -> None:
        self._open = open_detector
        self._detector: Detector2D | None = None
        self._lock = threading.Lock()

    def __call__(
        self, look: Look, phrases: Sequence[str], threshold: float | None
    ) -> tuple[Look, Floats]:
        """Return the look to keep, and a row per match, in order of phrase and then of score.

        A row is x1, y1, x2, y2 as shares of the picture's sides, the score and the phrase's index.
        """
        with self._lock:
            detector = self._detector = self._detector or self._open()
            with torch.inference_mode():
                look = detector.look(look["picture"]) if "picture" in look else look
                groups = detector.rate(look, list(dict.fromkeys(phrases)))
        rows = best_matches(groups, detector.threshold if threshold is None else threshold)
        rows[:, 5] = np.sort(np.unique(phrases, return_index=True)[1])[rows[:, 5].astype(int)]
        return look, rows[np.argsort(rows[:, 5], kind="stable")]


def best_matches(groups: list[tuple[NDArray[Any], NDArray[Any]]], threshold: float) -> Floats:
    """Give each box its best phrase, and return the rows that are no duplicates, best first."""
    parts, first = [], 0
    for boxes, scores in groups:
        parts.append(np.column_stack([boxes.clip(0, 1), scores.max(1), first + scores.argmax(1)]))
        first += scores.shape[1]
    rows = np.concatenate(parts).astype(np.float64)
    rows = rows[(rows[:, 4] >= threshold) & (rows[:, 2:4] - rows[:, :2] > 1e-4).all(axis=1)]
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    return rows[suppress(rows[:, :4], rows[:, 5], _SAME_PHRASE_IOU, _OTHER_PHRASE_IOU)]


def load(name: str) -> Detector2D:
    """Load a hub id or a folder. Only safetensors are read, and no code of its own is run."""
    from transformers import AutoConfig, AutoModelForZeroShotObjectDetection, AutoProcessor
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    safely = {"trust_remote_code": False}
    try:
        kind = AutoConfig.from_pretrained(name, **safely).model_type
        if kind not in _FAMILIES:
            raise ValueError(f"it is a {kind}, and must be one of {', '.join(_FAMILIES)}")
        processor = AutoProcessor.from_pretrained(name, **safely)
        network, report = AutoModelForZeroShotObjectDetection.from_pretrained(
            name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **safely
        )
        if report["missing_keys"]:
            raise ValueError(f"the tensor {min(report['missing_keys'])} is missing")
    except Exception as error:  # the hub's, its HTTP client's and each file format's own
        failure = ModelError if Path(name).is_dir() or type(error) is ValueError else DownloadError
        reason = str(error).strip().partition("\n")[0]
        raise failure(
            f"cannot load the grounder {name} ({reason}); choose another with --grounder"
        ) from error
    return _FAMILIES[kind](network.eval().requires_grad_(False), processor)
