"""Query the server with `tritonclient` alone: a box with the image, then a point by scene id."""

import argparse
import json
from pathlib import Path

import numpy as np
from tritonclient import grpc


def tensor(name: str, datatype: str, array: np.ndarray) -> grpc.InferInput:
    return grpc.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def show(reply: grpc.InferResult) -> None:
    print(json.dumps({name: reply.as_numpy(name).tolist() for name in ("CENTER", "SIZE", "YAW")}))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", type=Path)
parser.add_argument("box", type=float, nargs=4, help="x1 y1 x2 y2")
parser.add_argument("--url", default="localhost:8001")
options = parser.parse_args()

with grpc.InferenceServerClient(options.url) as client:
    image = tensor("IMAGE", "BYTES", np.array([options.image.read_bytes()], dtype=object))
    reply = client.infer("detany3d", [image, tensor("BOXES", "FP64", np.array([options.box]))])
    show(reply)

    scene = tensor("SCENE_ID", "BYTES", reply.as_numpy("SCENE"))
    middle = np.reshape(options.box, (1, 2, 2)).mean(axis=1)
    show(client.infer("detany3d", [scene, tensor("POINTS", "FP64", middle)]))
