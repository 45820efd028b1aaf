"""A training-free baseline: a mask and a depth map, lifted to a box."""
