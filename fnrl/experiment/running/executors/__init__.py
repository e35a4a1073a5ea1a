"""Where shards run. Nothing here imports torch, so workers can start before it has loaded."""
