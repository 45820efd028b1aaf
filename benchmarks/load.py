"""A closed-loop load generator. Its requests are made ahead, so it takes little of a shared CPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

from detany3d import protocol

_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_UNLIMITED = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


def request(**values):
    """Return the bytes of a request for the outputs that `Client` takes of a known scene."""
    message = service_pb2.ModelInferRequest(model_name=protocol.ENSEMBLE)
    for name, array in protocol.pack(**values).items():
        message.inputs.add(name=name, datatype=protocol.INPUTS[name].datatype, shape=array.shape)
        is_text = array.dtype == object
        message.raw_input_contents.append(
            serialize_byte_tensor(array).item() if is_text else array.tobytes()
        )
    for name in protocol.BOX_FIELDS:
        message.outputs.add(name=name.upper())
    return message.SerializeToString()


def channel(url):
    return grpc.insecure_channel(url, _UNLIMITED)


def sender(connected):
    """Return a function that sends a request's bytes, and raises unless it succeeds."""
    return connected.unary_unary(_METHOD)


def run(task, clients, going, pause=0):
    """Have each client repeat `task`, at least once, while `going()`. Return rate and latency."""

    def repeat(_):
        times = []
        while not times or going():
            start = time.perf_counter()
            task()
            times.append(time.perf_counter() - start)
            if pause:
                time.sleep(pause)
        return times

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = np.concatenate(list(pool.map(repeat, range(clients))))
    rate = len(times) / (time.perf_counter() - start)
    median, tail = 1e3 * np.percentile(times, [50, 99])
    return {"timed": len(times), "per second": rate, "p50, ms": median, "p99, ms": tail}


def lasting(seconds):
    """Return a function that is true for this long."""
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() < end
