"""What `scripts/gpu` runs: the checks and timings for a machine with a GPU."""
