"""The loops: what each kind of algorithm does with a rollout."""
