"""What executes the models on a device."""
