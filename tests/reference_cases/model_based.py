"""Replays the golden vectors of TOM. Each function takes a case and an `updater`."""

CHECKS = {}
