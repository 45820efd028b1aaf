"""Time one model from JPEG to boxes through the library, gRPC and the command line.

With --grounder, text queries are timed too.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import jpeg, options, random_boxes, rare_phrase, renewed, seconds
from benchmarks.report import Report
from conformance.kit import seeded_checkpoint
from detany3d import Client, Detector
from detany3d.serving.launcher import Server, free_ports
from detany3d.serving.settings import Settings

SIZES = [(640, 480), (1600, 900), (8000, 6000)]


def detect_new(detector, image):
    return detector.detect(renewed(image), boxes=random_boxes(8, 640, 480))


def measure(detector, images, repeats, with_text):
    """Return seconds per task."""
    times = {
        f"new {w}x{h} image, 8 boxes": seconds(
            partial(detect_new, detector, image), repeats, min(repeats, 3)
        )
        for (w, h), image in images.items()
    }
    scene = detector.encode(images[1600, 900])
    for count in (1, 64):
        query = partial(detector.detect, scene, boxes=random_boxes(count, 1600, 900))
        times[f"cached, {count} at once"] = seconds(query, 3 * repeats, 3)
    times["cached, 8 with masks"] = seconds(
        partial(detector.detect, scene, boxes=random_boxes(8, 1600, 900), masks=True), repeats
    )
    times["depth map"] = seconds(partial(detector.depth_map, scene), repeats)
    if with_text:
        detector.detect(scene, text=[rare_phrase()])  # which loads the grounder
    depth = np.full((900, 1600), 10, np.float32)
    scene = detector.encode(images[1600, 900], depth=depth)
    query = partial(detector.detect, scene, boxes=random_boxes(64, 1600, 900))
    times["cached, 64 with measured depth"] = seconds(query, repeats)

    def ask(count):
        return detector.detect(scene, text=[rare_phrase() for _ in range(count)], threshold=1)

    if with_text:  # nothing matches, since each match costs what a box prompt does
        times["a scene's first phrase"] = seconds(partial(ask, 1), 1, 0)
        times["another new phrase"] = seconds(partial(ask, 1), 9, 0)
        times["512 new phrases"] = seconds(partial(ask, 512), 1, 0)
    return times


def command(path, *where):
    """Return the seconds that `detany3d detect` takes."""
    arguments = [sys.executable, "-m", "detany3d", "detect", path, "--box=9,9,500,500", *where]
    return seconds(partial(subprocess.check_output, arguments), 1, 0)


def main():
    given = options(
        __doc__, model={"help": "default: the full size, seeded"}, grounder={"metavar": "ID|FOLDER"}
    )
    model, device = given.model or str(seeded_checkpoint()), str(given.device)
    repeats = 1 if device == "cpu" else 9
    images = {size: jpeg(*size) for size in SIZES}

    with Report("interfaces", given) as report, tempfile.TemporaryDirectory() as folder:
        report.plot("Tasks", "library, ms", "gRPC, ms")
        path = Path(folder, "photo.jpg")
        path.write_bytes(images[1600, 900])
        alone = command(path, "--model", model, "--device", device)
        report.add("The command", "loading the model", {"s": alone})
        settings = Settings(model, device, grounder=given.grounder, **free_ports())
        with Server(settings) as server, Client(server.url) as client:
            remote = measure(client, images, repeats, given.grounder)
            taken = command(path, "--url", server.url)
            report.add("The command", "on a server that has the image", {"s": taken})
            family = psutil.Process().children(recursive=True)
            held = sum(process.memory_full_info().pss for process in family)
            report.add("The server", "host memory", {"GB": held / 1e9})

        detector = Detector.load(model, device=device, grounder=given.grounder)
        for task, taken in measure(detector, images, repeats, given.grounder).items():
            report.add("Tasks", task, {"library, ms": 1e3 * taken, "gRPC, ms": 1e3 * remote[task]})


if __name__ == "__main__":
    main()
