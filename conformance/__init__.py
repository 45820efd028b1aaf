"""Seeded weights, test images and the release's outputs for them. See README.md."""
