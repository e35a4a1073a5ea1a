"""Attention from products and a softmax. Torch's fused operators do not vmap."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fnrl.core.ordinary.forms import FORMS, replaces
from fnrl.core.torch_private import ARE_LEFT_ALIGNED, transform_level


@replaces(functional.scaled_dot_product_attention, always=True)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(scale Q K^T + mask) V`. A query that may see no key gives zeros."""
    if not (transform_level() or dropout_p) or (is_causal and attn_mask is not None):
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = scores.where(rows[:, None] >= columns, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        if attn_mask.dtype == torch.bool:
            scores = scores.where(attn_mask, -math.inf)
        else:
            scores = scores + attn_mask.to(scores.dtype)
        sees = (scores != -math.inf).any(-1, keepdim=True)
        weights = scores.where(sees, 0.0).softmax(-1) * sees
    if dropout_p:
        dropped = FORMS[functional.dropout](weights, dropout_p)
        weights = functional.dropout(weights, dropout_p) if dropped is NotImplemented else dropped
    return weights @ value


# `nn.TransformerEncoder` reads its padding mask only to see whether it may use nested tensors.
replaces(ARE_LEFT_ALIGNED)(lambda *_: False)
