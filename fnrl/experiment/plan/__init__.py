"""From arguments to members and shards: what they need, and whether they continue a stored run."""
