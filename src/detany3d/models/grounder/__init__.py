"""Open-vocabulary 2D detectors, which turn phrases into box prompts."""
