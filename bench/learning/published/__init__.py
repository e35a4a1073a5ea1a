"""The rows that are compared with other people's published returns."""
