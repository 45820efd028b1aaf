"""What `lift` knows of common things: their typical sizes, and which one a label means."""

import re
from functools import lru_cache
from pathlib import Path

import numpy as np

_LINES = Path(__file__).with_name("things.tsv").read_text(encoding="utf-8").splitlines()
_ROWS = [line.split("\t") for line in _LINES if not line.startswith("#")]

NAMES = [row[0].partition("|")[0] for row in _ROWS]
SIZES = np.array([row[1:4] for row in _ROWS], dtype=np.float64)
"""(things, 3): length, height and width in metres."""
SPREADS = np.array([row[4] for row in _ROWS], dtype=np.float64)
"""(things,): the deviation of the logarithm of the scale."""

_INDEX = {name.replace(" ", ""): i for i, row in enumerate(_ROWS) for name in row[0].split("|")}
_NOT_TO_SCALE = {"toy", "model", "miniature", "doll", "plush", "lego"}
_AFTER_THE_NOUN = re.compile(r" (?:with|on|in|at|near|by|under|behind|next|that|which) .*")


@lru_cache(4096)
def thing_of(label: str) -> int | None:
    """Return the row for a label such as "Traffic_cone", "red cars" or "vehicle.bus.rigid"."""
    for part in reversed(label.lower().split(".")):
        words = _AFTER_THE_NOUN.sub("", " ".join(re.findall(r"[^\W\d_]+", part))).split()
        if _NOT_TO_SCALE.intersection(words):
            return None
        for first in range(len(words)):  # the noun comes last
            name = "".join(words[first:])
            for form in (name, name.removesuffix("s"), name.removesuffix("es")):
                if form in _INDEX:
                    return _INDEX[form]
    return None
