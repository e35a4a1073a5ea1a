"""Train many reinforcement-learning agents in one batched call."""
