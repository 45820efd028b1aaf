from detany3d.serving.grounder import Model

TritonPythonModel = Model
