"""`Query`, all that one request asks of a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from detany3d import limits
from detany3d.errors import InputError
from detany3d.geometry.arrays import Floats
from detany3d.geometry.prompts import Prompts, parse_names


@dataclass(frozen=True, eq=False)
class Query:
    """The fields after `prompts` are as for `detect`."""

    prompts: Prompts
    masks: bool = False
    rescale_focal: bool = False
    text: tuple[str, ...] = ()
    threshold: float | None = None

    def with_text(self, text: Sequence[str] | None, threshold: float | None) -> "Query":
        """Validate and add a caller's phrases."""
        if text is None and threshold is None:
            return self
        phrases = parse_names(text, "text", "phrase", limits.PHRASES)
        for index, phrase in enumerate(phrases):
            if not phrase.strip():
                raise InputError(f"phrase {index} is empty")
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise InputError(f"the threshold must be a number from 0 to 1; got {threshold!r:.40}")
        threshold = None if threshold is None else float(threshold)
        return replace(self, text=tuple(phrases), threshold=threshold)

    @property
    def names(self) -> NDArray[np.str_]:
        """The label for each value of a result's `prompt`."""
        return np.array([*self.prompts.labels, *self.text], dtype=np.str_)

    def on(self, width: int, height: int) -> "Query":
        """Return the query clipped to an image, refusing what cannot apply to one of this size."""
        if self.masks and len(self.prompts) * width * height > limits.MASK_PIXELS:
            most = limits.MASK_PIXELS // (width * height)
            raise InputError(f"one request may ask for at most {most} masks of {width}x{height}")
        return replace(self, prompts=self.prompts.inside(width, height))

    def with_matches(self, matches: Floats, width: int, height: int) -> "Query":
        """Return the query with a grounder's rows as box prompts, in place of its text."""
        if len(self.prompts) + len(matches) > limits.PROMPTS:
            raise InputError(
                f"the text has {len(matches)} matches, and the limit is {limits.PROMPTS} prompts "
                "per request; raise the threshold"
            )
        index = len(self.prompts) + matches[:, 5].astype(np.int64)
        xy = matches[:, :4].reshape(-1, 2, 2) * (width, height)
        found = Prompts(xy, np.zeros(len(xy), np.int32), self.names[index], index, matches[:, 4])
        prompts = Prompts.concatenate([self.prompts, found])
        return replace(self, prompts=prompts, text=()).on(width, height)
