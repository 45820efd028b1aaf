"""Turning a checkpoint into ONNX graphs and TensorRT engines, checked against PyTorch."""
