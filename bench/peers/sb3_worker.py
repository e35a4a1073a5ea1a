"""Times one Stable-Baselines3 or sb3-contrib agent, with no evaluation, monitor or log."""

from stable_baselines3.common.logger import Logger

from bench.peers.protocol import Meter
from bench.peers.sb3_models import build, vector_env

REPLAY_STEPS_PER_CHUNK = 32


def main() -> None:
    meter = Meter()
    workload, settings = meter.workload, meter.workload.settings
    env = vector_env(workload.env, settings["num_envs"])
    model = build(workload.algorithm, env, settings, seed=meter.index)
    model.set_logger(Logger(folder=None, output_formats=[]))

    def learn(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, log_interval=None, reset_num_timesteps=False)
        return model.num_timesteps - before

    def chunk() -> int:
        if workload.update_only:
            model.train(REPLAY_STEPS_PER_CHUNK, settings["batch_size"])
            return REPLAY_STEPS_PER_CHUNK
        return learn(env.num_envs * settings.get("rollout_steps", REPLAY_STEPS_PER_CHUNK))

    # `learn` rounds up to a whole iteration, so this stops just after the first update.
    steps = learn(settings.get("learning_starts", 0) + 1)
    while meter.record(steps):
        steps = chunk()


if __name__ == "__main__":
    main()
