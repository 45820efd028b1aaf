from detany3d.serving.interpreter import Model

TritonPythonModel = Model
