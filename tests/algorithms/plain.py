"""fnrl's networks as plain torch modules, for updates that are written apart from fnrl's."""

from copy import deepcopy

import torch
from torch import nn
from torch.distributions import Normal

from fnrl.nets.module import modules_in


def module_of(net):
    """An `nn.Module` with the weights of a `Net` or a `Learner`. MLPs have ReLU unless said."""
    net = getattr(net, "params", net)
    if own := next(modules_in(net), None):
        module = own.factory(own.inputs, own.outputs)
        module.load_state_dict(_bare(net.weights), strict=False)
        return module
    body = getattr(net.architecture, "body", net.architecture)
    layers = []
    for index in range(len(body.sizes) - 1):
        layer = nn.Linear(*body.sizes[index : index + 2])
        layer.load_state_dict({n: net.weights[f"{index}.{n}"] for n in ("weight", "bias")})
        layers += [layer, {"relu": nn.ReLU, "tanh": nn.Tanh}[body.activation]()]
    return nn.Sequential(*layers[:-1])


def _bare(weights):
    return {name.removeprefix("module."): x for name, x in weights.items()}


def assert_same_weights(net, module):
    def floats(each):
        return {name: x for name, x in each.state_dict().items() if x.is_floating_point()}

    torch.testing.assert_close(floats(module_of(net)), floats(module), atol=1e-8, rtol=0)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def q_of(critic, obs, action):
    return critic(torch.cat([obs, action], 1))[:, 0]


class PlainSAC:
    """The networks and optimisers of a SAC state, and the steps that its variants share."""

    def __init__(self, state, lr=1e-3, **adam):
        self.actor, self.critics = module_of(state.actor), [*map(module_of, state.critics)]
        self.targets = deepcopy(self.critics)
        self.log_alpha = state.temperature.params.clone().requires_grad_()
        self.actor_adam = torch.optim.Adam(self.actor.parameters(), lr, **adam)
        self.critic_adam = torch.optim.Adam(nn.ModuleList(self.critics).parameters(), lr, **adam)
        self.alpha_adam = torch.optim.Adam([self.log_alpha], lr)

    def sample(self, obs, noise):
        """The action, and alpha times its log-probability, and that log-probability."""
        mean, log_std = self.actor(obs).chunk(2, 1)
        u = mean + log_std.exp() * noise
        log_prob = (Normal(mean, log_std.exp()).log_prob(u) - (1 - u.tanh() ** 2).log()).sum(1)
        return u.tanh(), self.log_alpha.exp().detach() * log_prob, log_prob

    def fit_critics(self, batch, noise, next_q):
        with torch.no_grad():
            action, cost, _ = self.sample(batch.next_obs, noise)
            target = batch.reward + 0.99 * ~batch.terminated * (
                next_q(batch.next_obs, action) - cost
            )
        errors = [q_of(critic, batch.obs, batch.action) - target for critic in self.critics]
        descend(self.critic_adam, sum(error.square().mean() for error in errors))
        for critic, own in zip(self.critics, self.targets, strict=True):
            for new, old in zip(critic.parameters(), own.parameters(), strict=True):
                old.data.lerp_(new.data, 0.005)

    def fit_actor(self, obs, noise, combine):
        action, cost, log_prob = self.sample(obs, noise)
        q = combine(torch.stack([q_of(critic, obs, action) for critic in self.critics]), 0)
        descend(self.actor_adam, (cost - q).mean())
        descend(self.alpha_adam, self.log_alpha * (action.shape[1] - log_prob.mean().detach()))

    def assert_is(self, state):
        nets = state.actor, *state.critics, *state.targets
        for net, module in zip(nets, (self.actor, *self.critics, *self.targets), strict=False):
            assert_same_weights(net, module)
        assert abs(state.temperature.params - self.log_alpha) < 1e-8
