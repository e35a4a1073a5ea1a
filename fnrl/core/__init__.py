"""Pytrees, random streams, settings, spaces and errors."""
