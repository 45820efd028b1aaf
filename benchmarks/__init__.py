"""Run these from the checkout, as in `python -m benchmarks.stages`."""
