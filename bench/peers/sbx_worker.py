"""Times one SBX agent, with no evaluation, monitor or log."""

import gymnasium
import jax
import sbx
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from bench.peers.protocol import Meter

STEPS_PER_CHUNK = 8


def main() -> None:
    meter = Meter()
    workload, settings = meter.workload, dict(meter.workload.settings)
    env = DummyVecEnv([lambda: gymnasium.make(workload.env)] * settings.pop("num_envs"))
    hidden = list(settings.pop("hidden"))
    policy = {"net_arch": hidden, "activation_fn": getattr(jax.nn, settings.pop("activation"))}
    if workload.algorithm == "crossq":  # as in fnrl's recipe, only the critics are normalised
        critic = [settings.pop("critic_width")] * len(hidden)
        policy |= {"net_arch": {"pi": hidden, "qf": critic}, "batch_norm_actor": False}
    kind = {"sac": sbx.SAC, "crossq": sbx.CrossQ}[workload.algorithm]
    model = kind("MlpPolicy", env, policy_kwargs=policy, seed=meter.index, **settings)
    model.set_logger(Logger(folder=None, output_formats=[]))

    def learn(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, log_interval=None, reset_num_timesteps=False)
        return model.num_timesteps - before

    # These first steps compile the update both with and without the actor's step.
    steps = learn(settings["learning_starts"] + STEPS_PER_CHUNK)
    while meter.record(steps):
        steps = learn(STEPS_PER_CHUNK)


if __name__ == "__main__":
    main()
