"""Twin delayed DDPG (Fujimoto et al. 2018), as the paper has it: three changes to DDPG."""

from dataclasses import dataclass

from torch import Tensor

from fnrl.algorithms.common.critics import MAX_CRITICS
from fnrl.algorithms.ddpg import DDPGNoise, DDPGState, action_size
from fnrl.algorithms.gsde import DDPGWithGSDE
from fnrl.core import random
from fnrl.core.settings import count, swept
from fnrl.kernels.exploration import smooth_target


@dataclass(frozen=True, kw_only=True)
class TD3(DDPGWithGSDE):
    """A deterministic actor with twin critics, a smoothed target action and delayed actor steps."""

    critics: int = count(2, high=MAX_CRITICS)  # the target takes the smaller value
    """How many critics there are. Each adds to the time to compile."""
    policy_delay: int = count(2)
    """The critics' steps for each step of the actor."""
    target_noise: float = swept(0.2)
    """The scale of the noise that smooths the target's action."""
    target_noise_clip: float = swept(0.5)
    """The `target_noise` is clipped to plus or minus this."""

    def update_noise(self, state: DDPGState, key: Tensor) -> DDPGNoise:
        normal = random.normal(key, (self.batch_size, action_size(state)))
        return super().update_noise(state, key)._replace(next_action=normal)

    def next_action(self, state: DDPGState, ahead: Tensor, noise: DDPGNoise) -> Tensor:
        """`a' = clamp(mu'(s') + clamp(target_noise * normal, -clip, clip), -1, 1)`."""
        assert isinstance(noise.next_action, Tensor)
        std, clip = state.settings["target_noise"], state.settings["target_noise_clip"]
        return smooth_target(state.actor_target(ahead), noise.next_action, std, clip)
