"""Unmodified Gymnasium environments, as a batch."""
