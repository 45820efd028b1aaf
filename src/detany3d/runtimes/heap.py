"""Reusing freed memory under glibc, since faulting in fresh pages for each tensor is slow."""

import ctypes
import mmap
import platform
from pathlib import Path

from torch import Tensor

from detany3d.models.stages import Graph

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_SLACK_BYTES = 2**29


def keep_freed_memory(large: bool) -> None:
    """Have this whole process keep freed blocks for later: all if `large`, or those to 32 MiB."""
    if _GLIBC:
        _GLIBC.mallopt(*((_M_MMAP_MAX, 0) if large else (_M_MMAP_THRESHOLD, 2**25)))
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if large else 2**28)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # threads' own arenas give their pages back regardless


class Trimmed:
    """Runs an encoder, and gives free pages back once the holes between kept blocks add up.

    The first run after that shows how much memory is really needed.
    """

    def __init__(self, function: Graph) -> None:
        self._function = function
        self._needed = 0

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if _GLIBC is None or _resident_bytes() <= self._needed + _SLACK_BYTES:
            return self._function(*inputs)
        _GLIBC.malloc_trim(0)
        outputs = self._function(*inputs)
        self._needed = _resident_bytes()
        return outputs


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
