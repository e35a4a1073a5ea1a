"""Strategies and contract checks for update functions."""
