"""`fnrl.Batched`: one vector environment for a whole shard."""
