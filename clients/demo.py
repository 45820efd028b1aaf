"""Start a server, send it a photo over gRPC, print the boxes and draw them. `make demo` runs this.

The photo is the Middlebury 2014 motorcycle (Scharstein et al.) that scikit-image ships.
"""

import argparse
import sys
import time
from pathlib import Path

from skimage.data import stereo_motorcycle

from detany3d import Client, Detany3dError
from detany3d.errors import DownloadError
from detany3d.io.results import to_table
from detany3d.models import catalogue
from detany3d.serving.launcher import Server, free_ports
from detany3d.serving.settings import Settings
from detany3d.viz.render import render, save_picture

INTRINSICS = [[994.978, 0, 311.193], [0, 994.978, 254.877], [0, 0, 1]]
MOTORCYCLE = [115, 75, 690, 452]
STEPS = (
    "first query, which encodes the image",
    "cached query",
    "first text query, which loads the grounder",
    "the box again, and a new text query",
)


def choose_model() -> str:
    try:
        catalogue.locate(catalogue.DEFAULT)
    except DownloadError as error:
        print(f"The released DetAny3D weights could not be fetched: {error.__cause__}")
        print("This demo runs `lift` instead, a small baseline that is much less accurate.\n")
        return catalogue.LIFT
    return catalogue.DEFAULT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: detany3d, or lift if that cannot be fetched")
    parser.add_argument("--picture", type=Path, default=Path("out/demo.png"))
    options = parser.parse_args()

    model = options.model or choose_model()
    photo = stereo_motorcycle()[0]
    prompts = {"boxes": [MOTORCYCLE], "labels": ["motorcycle"]}
    requests = prompts, prompts, {"text": ["stroller"]}, {**prompts, "text": ["cardboard box"]}
    print(f"Starting Triton with {model}. The first start downloads its weights.", flush=True)
    with Server(Settings(model, **free_ports())) as server, Client(server.url) as client:
        times = [time.perf_counter()]
        scene = client.encode(photo, intrinsics=INTRINSICS)
        for request in requests:
            found = client.detect(scene, **request)
            times.append(time.perf_counter())

    save_picture(render(photo, found), options.picture)
    print('\nFrom a box around the motorcycle, and the text "cardboard box":')
    print(f"{to_table(found)}\n")
    for name, start, end in zip(STEPS, times, times[1:], strict=False):
        print(f"{name:44}{1000 * (end - start):7.0f} ms")
    print(f"picture: {options.picture}")


if __name__ == "__main__":
    try:
        main()
    except Detany3dError as error:
        sys.exit(f"demo: {error}")
