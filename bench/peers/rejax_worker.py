"""Times rejax's own `train_iteration`, vmapped over members and jitted, with no evaluation.

Every departure from rejax's defaults makes its work equal to fnrl's, and each is less work.
"""

from typing import Any

import jax
import numpy as np
import rejax
from rejax.buffers import ReplayBuffer

from bench.peers.protocol import Meter
from bench.speed.workloads import Workload

REPLAY_ITERATIONS_PER_CHUNK = 16


class TD3(rejax.TD3):
    """Trains the actor against the first critic, as fnrl and SB3 do; rejax runs both."""

    def update_actor(self, ts: Any, minibatch: Any) -> Any:
        first = ts.critic_ts.replace(params=jax.tree.map(lambda x: x[:1], ts.critic_ts.params))
        updated = super().update_actor(ts.replace(critic_ts=first), minibatch)
        return updated.replace(critic_ts=ts.critic_ts)


def sample_with_replacement(buffer: ReplayBuffer, num: int, rng: jax.Array) -> Any:
    """Samples as fnrl and SB3 do.

    rejax's own method ranks a random number for every slot of the buffer. That is slower than
    this at any `buffer_size`, and at 50,000 it costs more than a DQN update.
    """
    rows = jax.random.randint(rng, (num,), 0, buffer.num_entries)
    return jax.tree.map(lambda column: column[rows], buffer.data)


def build(workload: Workload) -> tuple[Any, int]:
    """The algorithm, and the environment steps in one of its iterations."""
    settings = workload.settings
    num_envs = settings["num_envs"]
    common = {"env": workload.env, "num_envs": num_envs, "total_timesteps": workload.steps}
    # Only PPO reads the hidden sizes from here; the others are built 64x64.
    network = {"activation": settings["activation"]}
    if workload.algorithm == "ppo":
        rows = num_envs * settings["rollout_steps"]
        return rejax.PPO.create(
            agent_kwargs=network | {"hidden_layer_sizes": settings["hidden"]},
            num_steps=settings["rollout_steps"],
            num_epochs=settings["epochs"],
            num_minibatches=rows // settings["batch_size"],
            **common,
        ), rows
    if settings["hidden"] != (64, 64) or settings["train_freq"] != 1:
        raise ValueError("rejax's replay algorithms need hidden=(64, 64) and train_freq=1")
    common |= {
        "batch_size": settings["batch_size"],
        "buffer_size": settings["buffer_size"],
        "fill_buffer": settings["learning_starts"],
        "num_epochs": settings["gradient_steps"],
    }
    if workload.algorithm == "sac":
        return rejax.SAC.create(agent_kwargs=network, **common), num_envs
    if workload.algorithm == "td3":
        # An iteration is `policy_delay` steps, each with a critic update, then one actor update.
        delay = settings["policy_delay"]
        return TD3.create(
            actor_kwargs=dict(network), critic_kwargs=dict(network), policy_delay=delay, **common
        ), num_envs * delay
    # The defaults, double Q-learning and a soft target update at each step, are more work.
    return rejax.DQN.create(
        agent_kwargs=network,
        ddqn=False,
        polyak=0.0,
        target_update_freq=settings["target_interval"] * num_envs // settings["gradient_steps"],
        **common,
    ), num_envs


def initial_state(algorithm: Any, keys: jax.Array) -> tuple[Any, Any]:
    """The members' state and its vmap axes.

    Counters stay unbatched, as they are in `vmap(algorithm.train)`. Batched, they would make each
    `cond` run both branches and each write to the replay a scatter.
    """

    def is_counter(leaf: np.ndarray) -> bool:
        return leaf.ndim == 1 and leaf.dtype.kind != "f"

    # Passing through NumPy drops weak types, which would cause a second compilation.
    state = jax.device_get(jax.jit(jax.vmap(algorithm.init_state))(keys))
    axes = jax.tree.map(lambda leaf: None if is_counter(leaf) else 0, state)
    state = jax.tree.map(lambda leaf: leaf[0] if is_counter(leaf) else leaf, state)
    return jax.device_put(state), axes


def main() -> None:
    meter = Meter()
    ReplayBuffer.sample = sample_with_replacement
    algorithm, iteration_steps = build(meter.workload)
    keys = jax.random.split(jax.random.PRNGKey(meter.index), meter.members)
    state, axes = initial_state(algorithm, keys)

    def train(state: Any, iterations: jax.Array) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, ts: algorithm.train_iteration(ts), state)

    train_members = jax.jit(jax.vmap(train, (axes, None), axes), donate_argnums=0)
    iterations = chunk = 1
    if meter.workload.algorithm != "ppo":
        # DQN tests the step count before it collects, so it starts one iteration later.
        iterations = algorithm.fill_buffer // iteration_steps + 1
        iterations += meter.workload.algorithm == "dqn"
        chunk = REPLAY_ITERATIONS_PER_CHUNK
    while True:
        state = jax.block_until_ready(train_members(state, iterations))
        if not meter.record(meter.members * iterations * iteration_steps):
            break
        iterations = chunk


if __name__ == "__main__":
    main()
