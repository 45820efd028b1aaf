"""Reading images, calibration and hub files, and writing results."""
