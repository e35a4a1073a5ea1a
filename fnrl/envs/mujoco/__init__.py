"""Gymnasium's MuJoCo tasks, for a whole shard in one `mujoco.batch`."""
