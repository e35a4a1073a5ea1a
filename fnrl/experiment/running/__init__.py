"""Training the shards: where they run, who watches them, and what is shown meanwhile."""
