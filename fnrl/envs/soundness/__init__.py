"""Finds out whether an environment can be trusted, before it is trained on."""
