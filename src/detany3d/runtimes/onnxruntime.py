"""The ONNX Runtime runtime: a graph that reads and writes PyTorch's tensors in place."""

from typing import Any

import torch
from torch import Tensor

from detany3d import extras
from detany3d.errors import ModelError
from detany3d.runtimes.manifest import Export
from detany3d.runtimes.pytorch import torch_dtype

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Arithmetic on shapes belongs on the CPU, but none of these does.
_HEAVY = {"Conv", "Gemm", "GridSample", "LayerNormalization", "MatMul", "Resize", "Softmax"}
_ERRORS_ONLY = 3


def library(device: torch.device) -> Any:
    """Return the module, if it can run on this device."""
    ort = extras.require("onnxruntime", "export" if device.type == "cpu" else "gpu")
    if device.type == "cuda" and _CUDA not in ort.get_available_providers():
        raise ModelError(
            "this ONNX Runtime has no CUDA support. The CPU and GPU packages overwrite each other: "
            f"run `pip uninstall onnxruntime onnxruntime-gpu`, then {extras.install_line('gpu')}"
        )
    return ort


class Session:
    """A `Graph`. It may be shared by threads."""

    def __init__(self, export: Export, graph: str, device: torch.device) -> None:
        ort = library(device)
        self._signature, self._device = export.manifest.signatures[graph], device
        options = ort.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_mem_pattern = False  # it keeps a plan and a block for every input shape
        # Idle workers would otherwise spin on the cores that the other graph needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        cuda = {"device_id": device.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers = [(_CUDA, cuda)] if device.type == "cuda" else [_CPU]
        path = export.onnx(graph)
        try:
            self._session = ort.InferenceSession(path, options, providers, enable_fallback=False)
        except Exception as error:  # its errors share no base class
            raise ModelError(f"ONNX Runtime cannot load {path}: {error}") from error
        if device.type == "cuda" and (stray := _HEAVY & self._operators_on_cpu()):
            raise ModelError(
                f"ONNX Runtime would run {', '.join(sorted(stray))} on the CPU and not on "
                f"{device}; its log says why, if its CUDA libraries did not load"
            )

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        signature, device = self._signature, self._device
        inputs = tuple(x.contiguous() for x in inputs)
        sizes = signature.sizes([x.shape for x in inputs])
        outputs = tuple(
            torch.empty(spec.sized(sizes), dtype=torch_dtype(spec), device=device)
            for spec in signature.outputs.values()
        )
        binding = self._session.io_binding()
        for bind, specs, tensors in (
            (binding.bind_input, signature.inputs, inputs),
            (binding.bind_output, signature.outputs, outputs),
        ):
            for (name, spec), x in zip(specs.items(), tensors, strict=True):
                bind(name, device.type, device.index or 0, spec.dtype, x.shape, x.data_ptr())
        if device.type == "cuda":  # it works on a stream of its own, which it waits for
            torch.cuda.current_stream(device).synchronize()
        self._session.run_with_iobinding(binding)
        return outputs

    def _operators_on_cpu(self) -> set[str]:
        parts = self._session.get_provider_graph_assignment_info()
        return {node.op_type for part in parts if part.ep_name == _CPU for node in part.get_nodes()}
