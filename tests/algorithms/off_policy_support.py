"""Small states, batches and trainers for the off-policy tests."""

from dataclasses import dataclass, replace

import torch
from gymnasium.spaces import Box

from fnrl import TensorEnv, Transition, random
from fnrl.core.tree import named_leaves, take
from fnrl.engine.calls import make_call
from fnrl.envs.source import resolve
from fnrl.training.trainer import make_trainer

FEATURES, ACTIONS = Box(-1, 1, (3,)), Box(-1, 1, (2,))


def first_state(algo, actions=ACTIONS):
    return algo.init(random.key(0), FEATURES, actions)


def normal(label, *shape):
    return random.normal(random.fold_in(random.key(0), label), shape)


def rows(*shape, discrete=False):
    """Random transitions, none of which ends an episode."""
    action = (
        (normal("action", *shape) > 0).long() if discrete else normal("action", *shape, 2).tanh()
    )
    never = torch.zeros(shape, dtype=torch.bool)
    obs, next_obs = normal("obs", *shape, 3), normal("next", *shape, 3)
    return Transition(obs, action, normal("reward", *shape), next_obs, never, never, {})


def updated(algo, state, batch, seed=0):
    return algo.update(state, batch, algo.update_noise(state, random.key(seed)))


def critic_target(algo, state, batch):
    """`[B]`: what an update gives the first critic's loss."""
    noting = algo.replace(critic_loss=lambda q, target: (q.sum(), {"target": target}))
    return updated(noting, state, batch)[1]["target"].reshape(-1, len(batch.reward))[0]


def constant(net, *outputs):
    """The MLP with weights that give `outputs` for every input."""
    weights = {name: torch.zeros_like(weight) for name, weight in net.weights.items()}
    return replace(net, weights=weights | {f"{len(weights) // 2 - 1}.bias": torch.tensor(outputs)})


def assert_same(actual, expected):
    torch.testing.assert_close(
        named_leaves(actual), named_leaves(expected), atol=0, rtol=0, equal_nan=True
    )


def trainer_for(algo, env, seeds=(0,), compile=False):
    return make_trainer([algo] * len(seeds), list(seeds), resolve(env), make_call(compile))


def iterated(trainer, iterations):
    for _ in range(iterations):
        trainer.advance()
    return trainer


def stored(trainer, member=0, buffer="replay"):
    """One member's replay in the order it was added, if it has not wrapped."""
    replay = trainer.buffers[buffer]
    return take(take(replay.rows, member), slice(int(replay.added[member])))


@dataclass(frozen=True)
class Still(TensorEnv):
    """The observation never changes. Each step terminates with probability `ends`."""

    ends: float = 0.0
    max_steps: int = 100
    observation_space = FEATURES
    action_space = ACTIONS

    def reset(self, key):
        return torch.ones(3)

    def observe(self, state):
        return state

    def step(self, state, action, key):
        return state, action.sum(), random.uniform(key, ()) < self.ends
