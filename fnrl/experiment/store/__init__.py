"""The run directory: its manifest, checkpoints, logs, replay files and code hashes."""
