"""Calibration files: `reader` tells the formats apart and chooses a camera."""
