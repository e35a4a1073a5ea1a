"""Auxiliary losses, models of the world, and rewards for exploring."""

import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from bench.reliability.breadth.case import ACTIONS, CONTROLS, HIDDEN, OBS, case, mlp

LATENT = 6


class Encoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.target = mlp(OBS, LATENT), mlp(OBS, LATENT).requires_grad_(False)


@case
class CURL(Encoders):
    def __init__(self):
        super().__init__()
        self.W = nn.Parameter(torch.rand(LATENT, LATENT))

    def forward(self, b):
        logits = self.encoder(b.obs) @ (self.W @ self.target(b.next_obs).T)
        logits = logits - torch.max(logits, 1)[0][:, None]
        return nn.CrossEntropyLoss()(logits, torch.arange(len(logits)).long().to(logits.device))


@case
class InfoNCE(Encoders):
    def forward(self, b):
        z = F.normalize(self.encoder(torch.cat([b.obs, b.next_obs])), dim=1)
        similarity = z @ z.t() / 0.1
        similarity.fill_diagonal_(float("-inf"))
        partners = torch.arange(len(z), device=z.device).roll(len(b.obs))
        return F.cross_entropy(similarity, partners)


@case
class SelfPrediction(Encoders):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(
            nn.Linear(LATENT + ACTIONS, HIDDEN),
            nn.BatchNorm1d(HIDDEN),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN, LATENT),
        )

    def forward(self, b):
        b, loss = b.in_time(), 0
        z = self.encoder(b.obs[0])
        for t in range(2):
            z = self.model(torch.cat([z, F.one_hot(b.action[t], ACTIONS).to(z)], -1))
            low, high = z.amin(1, keepdim=True), z.amax(1, keepdim=True)
            z = (z - low) / (high - low)
            loss -= F.cosine_similarity(z, self.target(b.next_obs[t]), dim=-1).mean()
        return loss


@case
class RandomNetworkDistillation(Encoders):
    def forward(self, b):
        var, mean = torch.var_mean(b.obs, 0)
        obs = ((b.next_obs - mean) / torch.sqrt(var + 1e-8)).clip(-5, 5)
        error = F.mse_loss(self.encoder(obs), self.target(obs), reduction="none").mean(-1)
        mask = (torch.rand(len(error), device=obs.device) < 0.75).type_as(error)
        return (error * mask).sum() / torch.max(mask.sum(), torch.ones((), device=obs.device))


@case
class Curiosity(Encoders):
    def __init__(self):
        super().__init__()
        self.inverse, self.ahead = mlp(2 * LATENT, ACTIONS), mlp(2 * LATENT, LATENT)
        self.embed = nn.Embedding(ACTIONS, LATENT)

    def forward(self, b):
        z, following = self.encoder(b.obs), self.encoder(b.next_obs)
        guess = self.ahead(torch.cat([z, self.embed(b.action)], 1))
        inverse = F.cross_entropy(self.inverse(torch.cat([z, following], 1)), b.action)
        return 0.8 * inverse + 0.1 * (guess - following.detach()).norm(2, dim=1).pow(2).mean()


@case
class NeighbourEntropy(Encoders):
    def forward(self, b):
        z = self.encoder(b.obs)
        distances = torch.cdist(z, self.encoder(b.next_obs))
        nearest = distances.topk(3, dim=1, largest=False).values.mean(1)
        return -(torch.log(1 + nearest) + torch.kthvalue(distances, 4, dim=1).values).mean()


@case
class EllipticalBonus(Encoders):
    def forward(self, b):
        z = self.encoder(b.obs)
        covariance = z.T @ z + 0.1 * torch.eye(LATENT, device=z.device)
        bonus = torch.einsum("bi,ij,bj->b", z, torch.inverse(covariance), z)
        return bonus.sqrt().mean() - 0.1 * torch.logdet(covariance)


@case
class SuccessorFeatures(Encoders):
    def forward(self, b):
        phi = self.encoder(b.obs)
        ridge = phi.T @ phi + torch.eye(LATENT, device=phi.device)
        task = torch.linalg.solve(ridge, phi.T @ b.reward)
        return F.mse_loss(torch.mv(self.encoder(b.next_obs), task), b.reward)


@case
class Decorrelation(Encoders):
    def forward(self, b):
        z, other = self.encoder(b.obs), self.encoder(b.next_obs)
        covariance = torch.cov(z.T)
        off_diagonal = covariance - torch.diag(torch.diagonal(covariance))
        spread = F.relu(1 - z.std(dim=0)).mean()
        return F.mse_loss(z, other) + spread + off_diagonal.pow_(2).sum() + torch.trace(covariance)


@case
class SpectralRank(Encoders):
    def forward(self, b):
        singular = torch.linalg.svdvals(self.encoder(b.obs))
        return singular[0] ** 2 - singular[-1] ** 2


@case
class Bisimulation(Encoders):
    def forward(self, b):
        z, order = self.encoder(b.obs), torch.randperm(len(b.obs))
        apart = F.smooth_l1_loss(z, z[order], reduction="none").sum(-1)
        ahead = self.target(b.next_obs)
        wanted = (b.reward - b.reward[order]).abs() + F.pairwise_distance(ahead, ahead[order])
        return (apart - wanted).pow(2).mean() + F.triplet_margin_loss(z, ahead, z[order])


@case
class Prototypes(Encoders):
    def forward(self, b):
        with torch.no_grad():
            q = torch.exp(self.target(b.next_obs) / 0.5).t()
            q /= q.sum()
            for _ in range(3):
                q *= (1 / LATENT / q.sum(dim=1)).unsqueeze(1)
                q *= (1 / q.shape[1] / q.sum(dim=0)).unsqueeze(0)
        return -(q.t() * F.log_softmax(self.encoder(b.obs) / 0.1, dim=1)).sum()


@case
class LatentStateSpace(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8 + CONTROLS, HIDDEN)
        self.prior, self.posterior = nn.Linear(HIDDEN, 8), nn.Linear(HIDDEN + OBS, 8)
        self.decoder = nn.Linear(HIDDEN + 8, OBS + 1)

    def forward(self, b):
        def latent(logits):
            probs = 0.99 * logits.unflatten(-1, (2, 4)).softmax(-1) + 0.01 / 4
            return D.Independent(D.OneHotCategoricalStraightThrough(probs=probs), 1)

        b, losses = b.in_time(), []
        h, z = b.obs.new_zeros(b.obs.shape[1], HIDDEN), b.obs.new_zeros(b.obs.shape[1], 8)
        for t in range(2):
            h = self.cell(torch.cat([z, b.control[t]], -1), h)
            prior, seen = self.prior(h), self.posterior(torch.cat([h, b.obs[t]], -1))
            z = latent(seen).rsample().flatten(-2)
            out = self.decoder(torch.cat([h, z], -1))
            kl = D.kl_divergence(latent(seen.detach()), latent(prior)).clip(min=0.01)
            ends = D.Bernoulli(logits=out[:, -1]).log_prob(b.done[t])
            losses.append(kl - ends - D.Normal(out[:, :-1], 1).log_prob(b.obs[t]).sum(-1))
        return torch.stack(losses).mean()


@case
class VariationalBehaviour(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(OBS + CONTROLS, 4), mlp(OBS + 2, CONTROLS)

    def forward(self, b):
        mean, log_std = self.encoder(torch.cat([b.obs, b.control], 1)).chunk(2, 1)
        posterior = D.Normal(mean, log_std.exp())
        guess = torch.sigmoid(self.decoder(torch.cat([b.obs, posterior.rsample()], 1)))
        kl = D.kl_divergence(posterior, D.Normal(0, 1)).mean()
        return F.binary_cross_entropy(guess, (b.control + 1) / 2) + 0.5 * kl


@case
class VectorQuantization(Encoders):
    def __init__(self):
        super().__init__()
        self.codes, self.decoder = nn.Embedding(5, LATENT), mlp(LATENT, OBS)

    def forward(self, b):
        z = self.encoder(b.obs)
        code = self.codes(torch.cdist(z, self.codes.weight).argmin(-1))
        rebuilt = F.mse_loss(self.decoder(z + (code - z).detach()), b.obs)
        return rebuilt + F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())


@case
class GradientPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(OBS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))

    def forward(self, b):
        real, fake = self.net(b.obs), self.net(b.next_obs)
        loss = F.binary_cross_entropy_with_logits(real, torch.ones_like(real))
        mixed = torch.lerp(b.obs, b.next_obs, torch.rand_like(real)).requires_grad_(True)
        out = self.net(mixed)
        [slope] = torch.autograd.grad(out, mixed, torch.ones_like(out), create_graph=True)
        return loss + F.softplus(fake).mean() + 10 * (slope.norm(2, dim=1) - 1).pow(2).mean()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


@case
class GradientReversal(Encoders):
    def __init__(self):
        super().__init__()
        self.domain = nn.Linear(LATENT, 1)

    def forward(self, b):
        logit = self.domain(Reversed.apply(self.encoder(b.obs), 0.3)).squeeze(1)
        return nn.BCEWithLogitsLoss()(logit, b.done)


@case
class RandomShifts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)

    def forward(self, b):
        x = F.pad(torch.cat([b.obs, b.next_obs], 1).view(-1, 1, 4, 4), (1,) * 4, "replicate")
        line = torch.linspace(-1 + 1 / 6, 1 - 1 / 6, 6, device=x.device)[:4]
        grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
        shift = torch.randint(0, 3, size=(len(x), 1, 1, 2), device=x.device, dtype=x.dtype) / 3
        shifted = F.grid_sample(x, grid + shift, padding_mode="zeros", align_corners=False)
        return F.mse_loss(self.conv(shifted).mean((1, 2, 3)), b.reward)


@case
class PixelAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3, stride=2, padding=1),
            nn.GroupNorm(2, 4),
            nn.LeakyReLU(),
            nn.Upsample(scale_factor=2),
            nn.ConvTranspose2d(4, 1, 3, padding=1),
        )

    def forward(self, b):
        image = torch.cat([b.obs, b.next_obs], 1).view(-1, 1, 4, 4)
        return F.mse_loss(self.net(image), image)
