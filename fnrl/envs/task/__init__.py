"""Tells the task that is scored from the wrappers that shape it for training."""
