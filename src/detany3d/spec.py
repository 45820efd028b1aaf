"""The type and shape of a named tensor, on the wire or in an exported graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BYTES": np.object_,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
    "INT32": np.int32,
    "UINT8": np.uint8,
}


@dataclass(frozen=True)
class Spec:
    """`datatype` is a KServe v2 name. Text in `shape` is a size that varies."""

    datatype: str
    shape: tuple[int | str, ...]
    meaning: str = ""

    @property
    def dims(self) -> list[int]:
        """The shape as Triton writes it."""
        return [size if isinstance(size, int) else -1 for size in self.shape]

    def sized(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape for these values of its letters. A size may be a quotient: "H//16"."""

        def resolve(size: str) -> int:
            name, _, divisor = size.partition("//")
            return sizes[name] // int(divisor or 1)

        return tuple(size if isinstance(size, int) else resolve(size) for size in self.shape)

    @property
    def dtype(self) -> Any:
        """The type as NumPy names it."""
        return _DTYPES[self.datatype]
