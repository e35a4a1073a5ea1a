"""Stateless networks over parameter pytrees."""
