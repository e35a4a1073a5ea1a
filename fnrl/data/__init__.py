"""Transitions, replay and running normalisers."""
