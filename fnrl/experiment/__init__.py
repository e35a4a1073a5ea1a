"""Members, shards, run directories and results."""
