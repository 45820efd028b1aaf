"""The models that fill the two stages: `detany3d` and `lift`."""
