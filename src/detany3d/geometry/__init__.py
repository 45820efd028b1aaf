"""Cameras and 3D boxes, in NumPy alone."""
