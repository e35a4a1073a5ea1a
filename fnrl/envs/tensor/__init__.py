"""Environments written as pure tensor functions, which step inside the compiled code."""
