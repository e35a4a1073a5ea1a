"""Ways to draw a batch from replay: the interface, n-step returns, priorities and hindsight."""
