"""The Triton ensemble: its repository, its launcher and the code of its models."""
