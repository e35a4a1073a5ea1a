"""Tuning with several seeds for each trial, in batches."""
