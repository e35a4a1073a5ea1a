"""Losses for policies, most of them through `torch.distributions`."""

import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from bench.reliability.breadth.case import ACTIONS, CONTROLS, GAMMA, OBS, case, mlp


class Policies(nn.Module):
    outputs = 2 * CONTROLS

    def __init__(self):
        super().__init__()
        self.pi, self.q = mlp(OBS, self.outputs), mlp(OBS + CONTROLS, 1)
        self.old = mlp(OBS, self.outputs).requires_grad_(False)


def gaussian(out):
    mean, log_std = out.chunk(2, dim=-1)
    return D.Independent(D.Normal(mean, log_std.clamp(-5, 2).exp()), 1)


@case
class ClippedSurrogate(Policies):
    outputs = ACTIONS

    def forward(self, b):
        b, advantages, last = b.in_time(), torch.zeros_like(b.in_time().reward), 0
        for t in reversed(range(len(advantages))):
            advantages[t] = last = b.reward[t] + GAMMA * 0.95 * (1 - b.done[t]) * last
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        pi = D.Categorical(logits=self.pi(b.obs))
        ratio = (pi.log_prob(b.action) - b.log_prob).exp()
        loss = torch.max(-advantages * ratio, -advantages * torch.clamp(ratio, 0.8, 1.2)).mean()
        return loss - 0.01 * pi.entropy().mean()


@case
class MaskedKLPenalty(Policies):
    outputs = ACTIONS

    def forward(self, b):
        legal = (b.next_obs[:, :ACTIONS] > -0.5) | F.one_hot(b.action, ACTIONS).bool()
        new, old = (
            D.Categorical(logits=net(b.obs).masked_fill(~legal, -1e8))
            for net in (self.pi, self.old)
        )
        return (D.kl_divergence(old, new) - new.log_prob(b.action) * b.reward).mean()


@case
class SquashedGaussian(Policies):
    def forward(self, b):
        pi = D.TransformedDistribution(gaussian(self.pi(b.obs)), D.TanhTransform(cache_size=1))
        action = pi.rsample()
        return (0.2 * pi.log_prob(action) - self.q(torch.cat([b.obs, action], -1))[:, 0]).mean()


@case
class BetaPolicy(Policies):
    def forward(self, b):
        new, old = (D.Beta(*(F.softplus(n(b.obs)) + 1).chunk(2, -1)) for n in (self.pi, self.old))
        gain = new.log_prob((b.control + 1) / 2).sum(-1) * b.reward
        return (D.kl_divergence(old, new) - 0.01 * new.entropy()).mean() - gain.mean()


@case
class ReparameterizedBeta(Policies):
    def forward(self, b):
        pi = D.Beta(*(F.softplus(self.pi(b.obs)) + 1).chunk(2, -1))
        action = pi.rsample()
        q = self.q(torch.cat([b.obs, 2 * action - 1], -1))[:, 0]
        return (0.2 * pi.log_prob(action).sum(-1) - q).mean()


@case
class DirichletAllocation(Policies):
    outputs = CONTROLS

    def forward(self, b):
        pi = D.Dirichlet(self.pi(b.obs).exp() + 0.5)
        return -(pi.log_prob(b.control.softmax(-1)) * b.reward + 0.1 * pi.entropy()).mean()


@case
class MixturePolicy(Policies):
    outputs = 3 * (1 + 2 * CONTROLS)

    def forward(self, b):
        out = self.pi(b.obs).view(len(b.obs), 3, -1)
        pi = D.MixtureSameFamily(D.Categorical(logits=out[..., 0]), gaussian(out[..., 1:]))
        sampled = pi.sample()
        return -pi.log_prob(b.control).mean() + 0.1 * pi.log_prob(sampled).mean()


@case
class MPO(Policies):
    def __init__(self):
        super().__init__()
        self.log_eta = nn.Parameter(torch.zeros(()))

    def forward(self, b):
        def full(out):
            mean, raw = out.chunk(2, -1)
            return D.MultivariateNormal(mean, scale_tril=torch.diag_embed(F.softplus(raw)))

        new, old, eta = full(self.pi(b.obs)), full(self.old(b.obs)), F.softplus(self.log_eta)
        actions = old.sample((5,))
        q = self.q(torch.cat([b.obs.expand(5, -1, -1), actions], -1)).squeeze(-1).detach()
        dual = eta * (0.1 + torch.logsumexp(q / eta, 0).mean() - torch.log(torch.tensor(5.0)))
        fit = (torch.softmax(q / eta.detach(), 0) * new.log_prob(actions)).sum(0).mean()
        return dual - fit + D.kl_divergence(old, new).mean()


@case
class FullCovariance(Policies):
    outputs = CONTROLS + CONTROLS**2

    def forward(self, b):
        out = self.pi(b.obs)
        root = out[:, CONTROLS:].reshape(-1, CONTROLS, CONTROLS)
        covariance = root @ root.mT + 0.1 * torch.eye(CONTROLS, device=out.device)
        pi = D.MultivariateNormal(out[:, :CONTROLS], covariance)
        return -(pi.log_prob(b.control) * b.reward + 0.01 * pi.entropy()).mean()


@case
class VMPO(Policies):
    def forward(self, b):
        best, rows = torch.topk(b.reward, len(b.reward) // 2)
        log_pi = gaussian(self.pi(b.obs)).log_prob(b.control)
        kl = D.kl_divergence(gaussian(self.old(b.obs)), gaussian(self.pi(b.obs)))
        return -(F.softmax(best, 0) * log_pi[rows]).sum() + kl.mean()


@case
class AdvantageWeighted(Policies):
    def forward(self, b):
        advantage = b.reward - self.q(torch.cat([b.obs, b.control], -1)).squeeze(-1)
        weight = torch.exp(advantage.detach() / 0.5).clamp_(max=20.0)
        return (
            advantage.pow(2).mean() - (weight * gaussian(self.pi(b.obs)).log_prob(b.control)).mean()
        )


@case
class SelfImitation(Policies):
    outputs = ACTIONS

    def forward(self, b):
        good = b.reward > 0
        return F.cross_entropy(self.pi(b.obs)[good], b.action[good])


@case
class SmoothedTargetWithCloning(Policies):
    outputs = CONTROLS

    def forward(self, b):
        noise = (torch.randn_like(b.control) * 0.2).clamp(-0.5, 0.5)
        action = self.pi(b.obs).tanh()
        q = self.q(torch.hstack([b.obs, (action + noise).clamp(-1, 1)]))
        return -2.5 / q.abs().mean().detach() * q.mean() + F.mse_loss(action, b.control)


@case
class GumbelSoftmax(Policies):
    outputs = CONTROLS

    def forward(self, b):
        logits = self.pi(b.obs)
        action = F.gumbel_softmax(logits, tau=0.7, hard=True)
        return -self.q(torch.cat([b.obs, action], 1)).mean() + 1e-3 * logits.square().mean()


@case
class OptionTermination(Policies):
    outputs = ACTIONS

    def forward(self, b):
        new, old = D.Bernoulli(logits=self.pi(b.obs)), D.Bernoulli(self.old(b.obs).sigmoid())
        ends = new.sample()
        gain = new.log_prob(ends).sum(-1) * b.reward
        return (D.kl_divergence(new, old) - 0.01 * new.entropy()).mean() - gain.mean()


@case
class HeavyTails(Policies):
    def forward(self, b):
        loc, raw = self.pi(b.obs).chunk(2, -1)
        scale, total = F.softplus(raw), torch.tensor(0.0, device=loc.device)
        for pi in (D.StudentT(3.0, loc, scale), D.Laplace(loc, scale), D.Cauchy(loc, scale)):
            total += -pi.log_prob(b.control).mean()
        return total - D.LogNormal(loc, scale).log_prob(b.control.exp()).mean()


@case
class CouplingFlow(nn.Module):
    def __init__(self):
        super().__init__()
        self.couplings = nn.ModuleList(mlp(OBS + 1, 2 * (CONTROLS - 1)) for _ in range(2))
        self.mix = nn.Parameter(torch.linalg.qr(torch.randn(CONTROLS, CONTROLS))[0].contiguous())

    def forward(self, b):
        x, log_det = torch.atanh(b.control), 0
        for coupling in self.couplings:
            kept, moved = x[:, :1], x[:, 1:]
            log_scale, shift = coupling(torch.cat([b.obs, kept], 1)).chunk(2, 1)
            x = torch.cat([kept, moved * log_scale.tanh().exp() + shift], 1).flip(1) @ self.mix
            log_det = log_det + log_scale.tanh().sum(1) + torch.slogdet(self.mix)[1]
        return -(D.Normal(0.0, 1.0).log_prob(x).sum(1) + log_det).mean()


@case
class DiffusionPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(OBS + CONTROLS + 4, CONTROLS)
        self.register_buffer("kept", torch.cumprod(1 - torch.linspace(1e-2, 0.3, 10), 0))

    def forward(self, b):
        t = torch.randint(0, 10, (len(b.obs),), device=b.obs.device)
        noise, kept = torch.randn_like(b.control), self.kept[t].unsqueeze(-1)
        angles = torch.outer(t.to(noise.dtype), torch.logspace(0, -2, 2, device=t.device))
        noisy = kept.sqrt() * b.control + (1 - kept).sqrt() * noise
        guess = self.net(torch.cat([b.obs, noisy, angles.sin(), angles.cos()], -1))
        return F.l1_loss(guess, noise)


@case
class KernelConstraint(Policies):
    outputs = CONTROLS

    def forward(self, b):
        def kernel(x, y):
            return torch.exp(-torch.cdist(x, y, p=1) / 2).mean()

        action = self.pi(b.obs).tanh()
        mmd = kernel(action, action) + kernel(b.control, b.control) - 2 * kernel(action, b.control)
        return (mmd + 1e-6).sqrt()


@case
class Preferences(Policies):
    def forward(self, b):
        returns = self.q(torch.cat([b.obs, b.control], -1)).view(2, -1, 2).sum(-1)
        label = (b.reward[:3] > 0).long()
        soft = -F.logsigmoid(returns[0] - returns[1]).mean()
        ranked = F.margin_ranking_loss(returns[0], returns[1], 2.0 * label - 1, margin=0.1)
        return F.cross_entropy(returns.T, label, label_smoothing=0.1) + soft + ranked
