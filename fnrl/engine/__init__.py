"""Runs one member's pure functions for a whole ensemble."""
