from detany3d.serving.prepare import Model

TritonPythonModel = Model
