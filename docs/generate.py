"""Rewrite what follows from the tensor tables: those of protocol.md, and model_repository/."""

import re
from pathlib import Path

from detany3d import protocol
from detany3d.export.profiles import design, read_profile
from detany3d.models.detany3d.config import RELEASED
from detany3d.serving.repository import write_portable

PAGE = Path(__file__).with_name("protocol.md")
REPOSITORY = PAGE.parent.with_name("model_repository")


def updated_page() -> str:
    """Return the page with the first table under each of two headings made anew."""
    page = PAGE.read_text(encoding="utf-8")
    for heading, tensors in (("Inputs", protocol.INPUTS), ("Outputs", protocol.OUTPUTS)):
        table = "| name | type | shape | meaning |\n|---|---|---|---|\n"
        for name, spec in tensors.items():
            shape = ", ".join(map(str, spec.shape))
            table += f"| `{name}` | {spec.datatype} | [{shape}] | {spec.meaning} |\n"
        page = re.sub(rf"(## {heading}\n[^|]*)(\|.*\n)+", rf"\g<1>{table}", page)
    return page


def write_repository(folder: Path) -> None:
    """Write the configs of the released model's export for an A100."""
    write_portable(folder, design(RELEASED, read_profile("a100")))


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
    write_repository(REPOSITORY)
