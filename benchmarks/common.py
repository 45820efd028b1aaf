"""Options, timing and inputs that the benchmarks share."""

import argparse
import io
import itertools
import platform
import re
import statistics
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from conformance.seeded_weights import procedural_image
from detany3d.runtimes.pytorch import choose_device

_serial = itertools.count()


def options(description, **extra):
    """Parse --device, --out and any `extra` options, and print the hardware."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument(
        "--out", type=Path, default="out/benchmarks", help="the folder (default: %(default)s)"
    )
    for name, settings in extra.items():
        parser.add_argument(f"--{name}", **settings)
    parsed = parser.parse_args()
    parsed.device = choose_device(parsed.device)
    print(f"{hardware(parsed.device)}, PyTorch {torch.__version__}", flush=True)
    return parsed


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{torch.get_num_threads()} cores of {name[1] if name else platform.machine()}"


def seconds(function, repeats, warm_up=1, summary=statistics.median):
    """Return the time of one call, including any work that it leaves running on a GPU."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return summary(times[warm_up:])


def ceiling(device):
    """Return GFLOP/s: the best of 15 products of 3136x1280 by 5120x1280, in the faster type."""
    return _product_rate(device, _faster_type(device), 15)


@cache
def _faster_type(device):
    return max((torch.bfloat16, torch.float32), key=lambda dtype: _product_rate(device, dtype, 2))


def _product_rate(device, dtype, repeats):
    burst = 100 if device.type == "cuda" else 1  # one product is too short to time on a GPU
    x, weight = (torch.randn(n, 1280, device=device).to(dtype) for n in (3136, 5120))
    best = seconds(lambda: [F.linear(x, weight).shape for _ in range(burst)], repeats, summary=min)
    return 2 * 3136 * 1280 * 5120 * burst / best / 1e9


def random_boxes(count, width, height):
    rng = np.random.default_rng(0)
    first = rng.uniform(0, 0.75, (count, 2))
    corners = np.hstack([first, first + rng.uniform(0.02, 0.25, (count, 2))])
    return corners * np.tile((width, height), 2)


@cache
def jpeg(width, height):
    buffer = io.BytesIO()
    picture = Image.fromarray(procedural_image(1600, 900, 0)).resize((width, height))
    picture.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def renewed(image):
    """Bytes after the end of a JPEG leave its pixels alone, and make it new to the cache."""
    return image + b"%d" % next(_serial)


def rare_phrase():
    """Return text that no grounder has met before."""
    return f"stroller number {next(_serial)}"
