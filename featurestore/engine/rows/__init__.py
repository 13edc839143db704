"""What a job's rows go through before a model: inputs, windows, preparing and rejecting."""
