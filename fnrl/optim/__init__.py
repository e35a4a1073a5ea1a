"""Optimisers and their helpers, as pure functions."""
