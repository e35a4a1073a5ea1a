"""Architectures, each fitted to the rewards."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from bench.reliability.breadth.case import ACTIONS, CONTROLS, HIDDEN, OBS, STEPS, case, mlp


class Fitted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(OBS, HIDDEN), nn.Linear(HIDDEN, 1)

    def forward(self, b):
        hidden = self.body(self.embed(b.obs), b).reshape(-1, HIDDEN)
        return F.mse_loss(self.head(hidden).squeeze(-1), b.reward)


@case
class NoisyNet(Fitted):
    def __init__(self):
        super().__init__()
        self.mu = nn.Parameter(torch.randn(HIDDEN, HIDDEN) / 4)
        self.sigma = nn.Parameter(torch.full((HIDDEN, HIDDEN), 0.1))
        self.register_buffer("epsilon", torch.zeros(HIDDEN, HIDDEN))

    def scaled_noise(self):
        x = torch.randn(HIDDEN, device=self.mu.device)
        return x.sign().mul_(x.abs().sqrt_())

    def body(self, x, b):
        self.epsilon.copy_(self.scaled_noise().ger(self.scaled_noise()))
        return F.linear(F.relu(x), self.mu + self.sigma * self.epsilon)


@case
class SimBa(Fitted):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.LayerNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.block = mlp(HIDDEN, HIDDEN)
        self.register_buffer("mean", torch.zeros(HIDDEN))

    def body(self, x, b):
        with torch.no_grad():
            self.mean.lerp_(x.mean(0), 0.1)
        x = x - self.mean
        return self.after(x + self.block(self.before(x)))


@case
class BroNet(Fitted):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(
            *(nn.Linear(HIDDEN, HIDDEN), nn.Dropout(0.1), nn.LayerNorm(HIDDEN), nn.ReLU()),
            *(nn.Linear(HIDDEN, HIDDEN), nn.LayerNorm(HIDDEN)),
        )

    def body(self, x, b):
        x = F.relu(F.layer_norm(x, (HIDDEN,)))
        return x + self.block(x)


@case
class SimplicialMish(Fitted):
    def body(self, x, b):
        return F.softmax(F.mish(x).view(*x.shape[:-1], -1, 4), dim=-1)


@case
class NormalizedWeights(Fitted):
    def __init__(self):
        super().__init__()
        self.spectral = parametrizations.spectral_norm(nn.Linear(HIDDEN, HIDDEN))
        self.weighted = parametrizations.weight_norm(nn.Linear(HIDDEN, HIDDEN))

    def body(self, x, b):
        return self.weighted(F.selu(self.spectral(x)))


@case
class PlasticActivations(Fitted):
    def __init__(self):
        super().__init__()
        self.prelu, self.mix = nn.PReLU(HIDDEN), nn.Linear(4 * HIDDEN, 2 * HIDDEN)

    def body(self, x, b):
        parts = F.relu(-x), self.prelu(x), torch.sin(2 * math.pi * x), F.hardswish(x)
        return F.glu(self.mix(torch.cat(parts, -1)))


@case
class FiLM(Fitted):
    def __init__(self):
        super().__init__()
        self.film, self.norm = nn.Linear(CONTROLS, 8), nn.InstanceNorm1d(4)

    def body(self, x, b):
        scale, shift = self.film(b.control).unsqueeze(-1).chunk(2, dim=1)
        return F.gelu(torch.addcmul(shift, 1 + scale, self.norm(x.view(-1, 4, 4))))


@case
class GatedTransformerXL(Fitted):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.LayerNorm(HIDDEN)
        self.relative = nn.Parameter(torch.randn(2 * STEPS, 2, HIDDEN // 2) / 4)
        self.gate = nn.GRUCell(HIDDEN, HIDDEN)

    def body(self, x, b):
        x = x.view(STEPS, -1, HIDDEN)
        whole = torch.cat([self.embed(b.next_obs).detach().view_as(x), x])
        q, k, v = self.qkv(self.norm(whole)).view(2 * STEPS, -1, 3, 2, HIDDEN // 2).unbind(2)
        place = torch.einsum("ibnd,jnd->ijbn", q[STEPS:], self.relative)
        padded = torch.cat([place.new_zeros(STEPS, 1, *place.shape[2:]), place], 1)
        place = padded.view(2 * STEPS + 1, STEPS, *place.shape[2:])[1:].view_as(place)
        scores = (torch.einsum("ibnd,jbnd->ijbn", q[STEPS:], k) + place) / math.sqrt(HIDDEN / 2)
        future = torch.triu(x.new_ones(STEPS, 2 * STEPS), diagonal=1 + STEPS).bool()
        scores.masked_fill_(future[:, :, None, None], -float("inf"))
        seen = torch.einsum("ijbn,jbnd->ibnd", scores.softmax(1), v)
        return self.gate(F.relu(seen).reshape(-1, HIDDEN), x.view(-1, HIDDEN))


@case
class CausalTransformer(Fitted):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(HIDDEN, 2, HIDDEN, dropout=0.1, batch_first=True)
        self.encoder, self.time = nn.TransformerEncoder(layer, 1), nn.Embedding(STEPS, HIDDEN)

    def body(self, x, b):
        x = x.view(-1, STEPS, HIDDEN) + self.time(torch.arange(STEPS, device=x.device))
        mask = nn.Transformer.generate_square_subsequent_mask(STEPS, x.device, x.dtype)
        return self.encoder(x, mask)


@case
class RotaryAttention(Fitted):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)

    def body(self, x, b):
        q, k, v = self.qkv(x).view(-1, STEPS, 3, 2, HIDDEN // 2).permute(2, 0, 3, 1, 4)
        rates = 100 ** -(torch.arange(4, device=x.device) / 4)
        angles = (torch.arange(STEPS, device=x.device)[:, None] * rates).repeat(1, 2)
        q, k = (
            y * angles.cos() + torch.cat([-y[..., 4:], y[..., :4]], -1) * angles.sin()
            for y in (q, k)
        )
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


@case
class EntityAttention(Fitted):
    def __init__(self):
        super().__init__()
        self.entity = nn.Linear(2, HIDDEN)
        self.attention = nn.MultiheadAttention(HIDDEN, 4, batch_first=True)

    def body(self, x, b):
        entities = self.entity(b.next_obs.view(-1, 4, 2))
        absent = torch.arange(4, device=x.device) > b.action[:, None]
        return self.attention(x[:, None], entities, entities, key_padding_mask=absent)[0]


@case
class DeepSets(Fitted):
    def __init__(self):
        super().__init__()
        self.phi = mlp(2, HIDDEN)

    def body(self, x, b):
        items = self.phi(b.next_obs.view(-1, 4, 2))
        present = (torch.arange(4, device=x.device) <= b.action[:, None]).unsqueeze(-1)
        largest = items.masked_fill(~present, -torch.inf).max(1).values
        return x + largest + (items * present).sum(1) / present.sum(1)


@case
class MessagePassing(Fitted):
    def __init__(self):
        super().__init__()
        self.message = mlp(2 * HIDDEN, HIDDEN)

    def body(self, x, b):
        source = torch.cdist(b.obs, b.obs).argsort(1)[:, 1:3].reshape(-1)
        target = torch.arange(len(x), device=x.device).repeat_interleave(2)
        messages = self.message(torch.cat([x[source], x.index_select(0, target)], -1))
        total = torch.zeros(x.shape, device=x.device).index_add_(0, source, messages)
        degree = torch.bincount(source, minlength=len(x)).clamp(min=1)
        index = source[:, None].expand_as(messages)
        return total / degree[:, None] + x.scatter_reduce(0, index, messages, "amax")


@case
class TopKExperts(Fitted):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(HIDDEN, ACTIONS)
        self.experts = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(ACTIONS))

    def body(self, x, b):
        logits = self.router(x)
        top, chosen = logits.topk(2, dim=-1)
        gates = torch.zeros_like(logits).scatter(-1, chosen, top.softmax(-1))
        return (torch.stack([expert(x) for expert in self.experts], -1) * gates[:, None]).sum(-1)


@case
class SoftExperts(Fitted):
    def __init__(self):
        super().__init__()
        self.slots = nn.Parameter(torch.randn(4, 2, 3))
        self.experts = nn.Parameter(torch.randn(2, 4, 4) / 2)

    def body(self, x, b):
        tokens = x.view(-1, 4, 4)
        logits = torch.tensordot(F.normalize(tokens, dim=-1), self.slots, dims=1)
        slots = torch.einsum("bmd,bmnp->bnpd", tokens, logits.softmax(1))
        outputs = torch.einsum("bnpd,nde->bnpe", slots, self.experts).relu()
        return logits.flatten(2).softmax(-1) @ outputs.flatten(1, 2)


@case
class RecurrentCore(Fitted):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(HIDDEN, HIDDEN)

    def body(self, x, b):
        x, outputs = x.view(STEPS, -1, HIDDEN), []
        state = (torch.zeros_like(x[0]),) * 2
        for row, done in zip(x, b.in_time().done, strict=True):
            state = self.cell(row, tuple((1 - done[:, None]) * s for s in state))
            outputs.append(state[0])
        return torch.stack(outputs)


@case
class LinearRecurrence(Fitted):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(HIDDEN, HIDDEN, 2, padding=1, groups=HIDDEN)

    def body(self, x, b):
        x = x.view(-1, STEPS, HIDDEN)
        gate = self.conv(x.transpose(1, 2))[..., :STEPS].transpose(1, 2)
        decay = torch.cumsum(-F.softplus(gate), dim=1)
        return torch.exp(decay + torch.logcumsumexp(F.logsigmoid(gate) + x - decay, dim=1))


@case
class ImpalaBlock(Fitted):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding="same")

    def body(self, x, b):
        x = F.max_pool2d(self.first(x.view(-1, 1, 4, 4)), 3, stride=2, padding=1)
        return x + self.second(F.relu(x))


@case
class Hypernetwork(Fitted):
    def __init__(self):
        super().__init__()
        self.hyper, self.pair = (
            nn.Linear(CONTROLS, HIDDEN**2),
            nn.Bilinear(HIDDEN, CONTROLS, HIDDEN),
        )

    def body(self, x, b):
        weight = self.hyper(b.control).view(-1, HIDDEN, HIDDEN) / 4
        return torch.matmul(weight, x.unsqueeze(-1)).squeeze(-1) + self.pair(x, b.control)
