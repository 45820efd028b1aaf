from detany3d.serving.finish import Model

TritonPythonModel = Model
