"""Losses for critics."""

import math

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from bench.reliability.breadth.case import ACTIONS, CONTROLS, GAMMA, HIDDEN, OBS, case, mlp


class QNetworks(nn.Module):
    outputs = ACTIONS

    def __init__(self):
        super().__init__()
        self.q = mlp(OBS, self.outputs)
        self.target = mlp(OBS, self.outputs).requires_grad_(False)


@case
class C51(QNetworks):
    outputs = ACTIONS * 11

    def forward(self, b):
        n, device = len(b.obs), b.obs.device
        atoms = torch.linspace(-5, 5, 11, device=device)
        with torch.no_grad():
            pmfs = self.target(b.next_obs).view(n, ACTIONS, 11).softmax(2)
            pmf = pmfs[torch.arange(n, device=device), (pmfs * atoms).sum(2).argmax(1)]
            tz = (b.reward[:, None] + GAMMA * atoms * (1 - b.done[:, None])).clamp(-5, 5)
            place = (tz + 5) / (atoms[1] - atoms[0])
            low, high = place.floor().clamp(0, 10), place.ceil().clamp(0, 10)
            to_low, to_high = (high + (low == high).float() - place) * pmf, (place - low) * pmf
            target = torch.zeros_like(pmf)
            for i in range(n):
                target[i].index_add_(0, low[i].long(), to_low[i])
                target[i].index_add_(0, high[i].long(), to_high[i])
        log_p = self.q(b.obs).view(n, ACTIONS, 11).log_softmax(2)[range(n), b.action]
        return -(target * log_p).sum(-1).mean()


@case
class RainbowProjection(QNetworks):
    outputs = 11

    def forward(self, b):
        n, device = len(b.obs), b.obs.device
        with torch.no_grad():
            p = F.softmax(self.target(b.next_obs), dim=1)
            z = torch.linspace(-5, 5, 11).to(device)
            tz = b.reward.unsqueeze(1) + (1 - b.done).unsqueeze(1) * GAMMA * z.unsqueeze(0)
            place = tz.clamp_(min=-5, max=5) + 5
            low, high = place.floor().to(torch.int64), place.ceil().to(torch.int64)
            low[(high > 0) * (low == high)] -= 1
            high[(low < 10) * (low == high)] += 1
            m = torch.zeros(n, 11, device=device)
            offset = torch.linspace(0, (n - 1) * 11, n, device=device).long().unsqueeze(1)
            m.view(-1).index_add_(0, (low + offset).view(-1), (p * (high - place)).view(-1))
            m.view(-1).index_add_(0, (high + offset).view(-1), (p * (place - low)).view(-1))
        return -torch.sum(m * F.log_softmax(self.q(b.obs), dim=1), 1).mean()


def quantile_huber(theta, target, tau):
    error = target.unsqueeze(1) - theta.unsqueeze(2)
    huber = F.huber_loss(error, torch.zeros_like(error), reduction="none")
    return (torch.abs(tau.unsqueeze(-1) - (error.detach() < 0).float()) * huber).sum(1).mean()


@case
class QuantileRegression(QNetworks):
    outputs = ACTIONS * 7

    def forward(self, b):
        tau = (torch.arange(7, device=b.obs.device) + 0.5) / 7
        ahead = self.target(b.next_obs).view(-1, ACTIONS, 7)
        best = ahead.mean(2).argmax(1, keepdim=True)[..., None].expand(-1, 1, 7)
        target = b.reward[:, None] + GAMMA * (1 - b.done[:, None]) * ahead.gather(1, best)[:, 0]
        theta = self.q(b.obs).view(-1, ACTIONS, 7)
        return quantile_huber(theta.take_along_dim(b.action[:, None, None], 1)[:, 0], target, tau)


@case
class ImplicitQuantiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.phi = nn.Linear(OBS, HIDDEN), nn.Linear(6, HIDDEN)
        self.head = nn.Linear(HIDDEN, 1)

    def quantiles(self, obs):
        tau = torch.rand(len(obs), 5, device=obs.device)
        cosines = torch.cos(math.pi * torch.arange(1, 7, device=obs.device) * tau[..., None])
        return self.head(F.relu(self.body(obs))[:, None] * F.relu(self.phi(cosines)))[..., 0], tau

    def forward(self, b):
        theta, tau = self.quantiles(b.obs)
        with torch.no_grad():
            target = b.reward[:, None] + GAMMA * self.quantiles(b.next_obs)[0]
        return quantile_huber(theta, target, tau)


@case
class FractionProposal(QNetworks):
    outputs = 6

    def forward(self, b):
        log_p = self.q(b.obs).log_softmax(-1)
        tau = F.pad(torch.cumsum(log_p.exp(), dim=-1), (1, 0))
        values = torch.sort(self.target(b.obs), dim=-1).values
        return (tau[:, 1:-1] * torch.diff(values)).sum(1).mean() + (log_p.exp() * log_p).mean()


@case
class TruncatedQuantiles(QNetworks):
    outputs = 10

    def forward(self, b):
        kept = torch.topk(self.target(b.next_obs), 8, largest=False).values
        tau = torch.arange(10, device=b.obs.device).float() / 10 + 0.05
        z = self.q(b.obs)
        risk = torch.quantile(z, 0.25, dim=1).mean() + z.median(dim=1).values.mean()
        return quantile_huber(z, b.reward[:, None] + GAMMA * kept, tau) - 0.1 * risk


@case
class HLGauss(QNetworks):
    outputs = 15

    def forward(self, b):
        support = torch.linspace(-8, 8, 16, device=b.obs.device)
        cdf = torch.special.erf((support - b.reward.unsqueeze(-1)) / (math.sqrt(2) * 0.8))
        probs = (cdf[..., 1:] - cdf[..., :-1]) / (cdf[..., -1] - cdf[..., 0]).unsqueeze(-1)
        return F.cross_entropy(self.q(b.obs), probs)


@case
class TwoHotSymlog(QNetworks):
    outputs = 21

    def forward(self, b):
        bins = torch.linspace(-3, 3, 21, device=b.obs.device)
        x = torch.sign(b.reward) * torch.log1p(b.reward.abs())
        above = torch.searchsorted(bins, x).clamp(1, 20)
        weight = ((x - bins[above - 1]) / (bins[above] - bins[above - 1]))[:, None]
        target = F.one_hot(above - 1, 21) * (1 - weight) + F.one_hot(above, 21) * weight
        logits = self.q(b.obs)
        return -(target * (logits - torch.logsumexp(logits, -1, keepdim=True))).sum(-1).mean()


@case
class MuZeroSupport(QNetworks):
    outputs = 9

    def forward(self, b):
        x = torch.sign(b.reward) * (torch.sqrt(b.reward.abs() + 1) - 1) + 0.001 * b.reward
        x = torch.clamp(x, -4, 3.999)
        floor = x.floor()
        target = torch.zeros(x.shape[0], 9).to(x.device)
        target.scatter_(1, (floor + 4).long().unsqueeze(-1), (1 - x + floor).unsqueeze(-1))
        target.scatter_(1, (floor + 5).long().unsqueeze(-1), (x - floor).unsqueeze(-1))
        logits = self.q(b.obs)
        logits.register_hook(lambda grad: grad * 0.5)
        return F.kl_div(logits.log_softmax(1), target, reduction="batchmean")


@case
class VTrace(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.value = mlp(OBS, ACTIONS), mlp(OBS, 1)

    def forward(self, b):
        b = b.in_time()
        log_pi = F.log_softmax(self.policy(b.obs), -1).flatten(0, 1)
        log_pi = -F.nll_loss(log_pi, b.action.flatten(), reduction="none").view_as(b.action)
        v, discount = self.value(b.obs).squeeze(-1), GAMMA * (1 - b.done)
        with torch.no_grad():
            rho = torch.exp(log_pi - b.log_prob).clamp(max=1.0)
            deltas = rho * (b.reward + discount * self.value(b.next_obs).squeeze(-1) - v)
            acc, result = torch.zeros_like(v[0]), []
            for t in reversed(range(len(v))):
                acc = deltas[t] + discount[t] * rho[t] * acc
                result.append(acc)
            vs = torch.stack(result[::-1]) + v
        return -(log_pi * deltas).sum() + 0.5 * F.mse_loss(v, vs, reduction="sum")


@case
class Retrace(QNetworks):
    def forward(self, b):
        b = b.in_time()
        q = self.q(b.obs)
        taken = q.gather(-1, b.action.unsqueeze(-1)).squeeze(-1)
        with torch.no_grad():
            ahead = self.target(b.next_obs)
            v = (ahead.softmax(-1) * ahead).sum(-1)
            c = (Categorical(logits=q).log_prob(b.action) - b.log_prob).exp().clamp_max(1)
            returns = torch.zeros(taken.shape, device=taken.device)
            returns[-1] = b.reward[-1] + GAMMA * v[-1]
            for t in range(len(q) - 2, -1, -1):
                returns[t] = b.reward[t] + GAMMA * v[t]
                returns[t] += GAMMA * c[t + 1] * (returns[t + 1] - taken[t + 1])
        return F.smooth_l1_loss(taken, returns)


@case
class Munchausen(QNetworks):
    def forward(self, b):
        now, ahead = self.target(b.obs), self.target(b.next_obs)
        bonus = 0.03 * F.log_softmax(now / 0.03, 1).gather(1, b.action[:, None])[:, 0]
        soft = (F.softmax(ahead / 0.03, 1) * (ahead - 0.03 * F.log_softmax(ahead / 0.03, 1))).sum(1)
        target = b.reward + 0.9 * bonus.clip(-1, 0) + GAMMA * (1 - b.done) * soft
        q = (self.q(b.obs) * F.one_hot(b.action, ACTIONS)).sum(1)
        return F.huber_loss(q, target)


@case
class DoubleDuelingQ(QNetworks):
    outputs = ACTIONS + 1

    def forward(self, b):
        def dueling(out):
            value, advantage = out.split([1, ACTIONS], dim=1)
            return value + advantage - advantage.mean(1, keepdim=True)

        best = dueling(self.q(b.next_obs)).max(1)[1].unsqueeze(1)
        ahead = dueling(self.target(b.next_obs)).gather(1, best).squeeze(1)
        ahead[b.done.bool()] = 0.0
        q = dueling(self.q(b.obs)).gather(1, b.action.view(-1, 1)).squeeze(1)
        return nn.SmoothL1Loss()(q, b.reward + GAMMA * ahead)


@case
class LargeMarginImitation(QNetworks):
    def forward(self, b):
        q = self.q(b.obs)
        margin = torch.full_like(q, 0.8).scatter_(1, b.action[:, None], 0.0)
        loss = (q + margin).amax(1) - q[torch.arange(len(q)), b.action]
        return loss.mean() + 1e-3 * sum(p.norm() ** 2 for p in self.q.parameters())


@case
class ConservativeQ(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.log_alpha = mlp(OBS + CONTROLS, 1), nn.Parameter(torch.zeros(()))

    def forward(self, b):
        n = len(b.obs)
        uniform = torch.empty(n * 5, CONTROLS, device=b.obs.device).uniform_(-1, 1)
        others = self.q(torch.cat([b.obs.repeat_interleave(5, dim=0), uniform], 1)).view(n, 5)
        data = self.q(torch.cat([b.obs, b.control], 1)).squeeze(1)
        gap = torch.logsumexp(others - math.log(0.5**CONTROLS), dim=1).mean() - data.mean()
        return F.mse_loss(data, b.reward) + self.log_alpha.exp().clamp(0, 1e6) * gap


@case
class ImplicitQ(QNetworks):
    outputs = 1

    def forward(self, b):
        u = (self.target(b.obs) - self.q(b.obs)).squeeze(-1)
        expectile = torch.mean(torch.abs(0.7 - (u < 0).float()) * u**2)
        z = torch.clamp(u / 2, max=5)
        top = torch.where(z.max() < -1, torch.tensor(-1.0, device=z.device), z.max()).detach()
        return expectile + (torch.exp(z - top) - (z + 1) * torch.exp(-top)).mean()


@case
class RandomizedEnsemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(5, OBS, HIDDEN) / 3)
        self.b = nn.Parameter(torch.zeros(5, 1, HIDDEN))
        self.out = nn.Parameter(torch.randn(5, HIDDEN) / 4)

    def qs(self, obs):
        hidden = F.silu(torch.baddbmm(self.b, obs.expand(5, -1, -1), self.w))
        return torch.einsum("ebh,eh->eb", hidden, self.out)

    def forward(self, b):
        with torch.no_grad():
            ahead = self.qs(b.next_obs)
            pair = torch.randperm(5, device=ahead.device)[:2]
            target = b.reward + GAMMA * ahead[pair].min(0).values
            weight = torch.sigmoid(-10 * ahead.std(0)) + 0.5
        kept = torch.bernoulli(torch.full_like(ahead, 0.8))
        return (kept * weight * (self.qs(b.obs) - target) ** 2).mean()


@case
class GaussianCritic(QNetworks):
    outputs = 2

    def forward(self, b):
        mean, raw = self.q(b.obs).unbind(-1)
        std = F.softplus(raw) + 1e-3
        nll = -Normal(mean, std).log_prob(b.reward).mean() - Normal(mean, 1.0).cdf(b.reward).mean()
        return nll + F.gaussian_nll_loss(mean, b.reward, std**2)


@case
class NormalizedAdvantage(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(OBS, 1 + CONTROLS + 6)

    def forward(self, b):
        value, mu, entries = self.net(b.obs).split([1, CONTROLS, 6], -1)
        rows, columns = torch.tril_indices(CONTROLS, CONTROLS, device=mu.device)
        lower = torch.zeros(len(mu), CONTROLS, CONTROLS, device=mu.device)
        lower[:, rows, columns] = entries
        lower.diagonal(dim1=1, dim2=2).exp_()
        gap = (b.control - mu.tanh()).unsqueeze(-1)
        q = value - 0.5 * (gap.transpose(1, 2) @ lower @ lower.transpose(1, 2) @ gap).squeeze(-1)
        return F.mse_loss(q.squeeze(-1), b.reward)


@case
class MonotonicMixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.agents, self.hyper = mlp(OBS // 2, ACTIONS), nn.Linear(OBS, 2 * 5 + 5 + 5)

    def forward(self, b):
        q = self.agents(b.obs.view(-1, 2, OBS // 2)).clone()
        q[b.next_obs.view(-1, 2, ACTIONS) > 1.5] = -9.0
        w1, b1, w2 = self.hyper(b.obs).split([10, 5, 5], 1)
        hidden = F.elu(torch.bmm(q.max(2)[0][:, None], w1.abs().view(-1, 2, 5)) + b1[:, None])
        error = torch.bmm(hidden, w2.abs()[..., None]).view(-1) - b.reward
        return ((error * (1 - b.done)) ** 2).sum() / (1 - b.done).sum()
