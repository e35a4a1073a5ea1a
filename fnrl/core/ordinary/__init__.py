"""Lets the user's code call torch as it would for one model, though it runs under `vmap`."""
