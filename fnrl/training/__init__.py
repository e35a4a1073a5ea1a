"""The loops: collect, then update."""
