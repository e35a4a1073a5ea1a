"""Times `mujoco.batch` alone on the workload's model: no observation, reward or agent."""

import gymnasium
from mujoco.batch import Batch

from bench.peers.bare_env_worker import untrained_actions
from bench.peers.protocol import Meter
from fnrl.envs.mujoco.simulations import stopped_clock


def main() -> None:
    meter = Meter()
    count = meter.members * meter.workload.settings["num_envs"]
    env = gymnasium.make(meter.workload.env).unwrapped
    batch = Batch(env.model, count, nthread=1)
    actions = untrained_actions(env.action_space, count, meter.index)

    def chunk() -> int:
        batch.reset()
        for batch.ctrl in actions:
            batch.step(nstep=env.frame_skip)
        return len(actions) * count

    while meter.record(chunk()):
        pass


if __name__ == "__main__":
    with stopped_clock():  # as in fnrl
        main()
