"""Small text files, and numbers as people type them."""

import re
from pathlib import Path

from detany3d.errors import InputError


def read_text(path: Path) -> str:
    """Return a UTF-8 file's content."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None


def parse_numbers(text: str) -> list[float]:
    """Return the numbers in text that holds only numbers, separators, brackets and comments."""
    words = re.findall(r"""[^\s,;\[\]()"']+""", re.sub(r"(?m)(^#|# ).*", "", text))
    for word in words:
        try:
            float(word)
        except ValueError:
            raise InputError(f"{word[:40]!r} is not a number") from None
    return [float(word) for word in words]
