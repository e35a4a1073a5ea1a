"""Benchmarks of speed and learning. Run them from the repository root."""
