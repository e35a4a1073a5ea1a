"""Environments whose observations carry an action mask."""
