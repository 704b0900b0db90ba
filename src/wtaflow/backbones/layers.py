"""Transformer layers shared by the backbones.

A condition is [batch, 1, width], or [batch, tokens, width] where each token has its own.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wtaflow.backbones.embeddings import Rotation
from wtaflow.core.conditioning import repeat_for_candidates

NORM_EPS = 1e-6
Norm = Callable[[int], nn.Module]


def build_layer_norm(width: int) -> nn.Module:
    """Return a new layer norm with no affine parameters."""
    return nn.LayerNorm(width, eps=NORM_EPS, elementwise_affine=False)


def build_rms_norm(width: int) -> nn.Module:
    """Return a new RMS norm with a learned gain."""
    return nn.RMSNorm(width, eps=NORM_EPS)


def apply_modulation(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Return AdaLN's tokens · (1 + scale) + shift."""
    return torch.addcmul(shift, tokens, 1 + scale)


def apply_rotary_embedding(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply rotary position embeddings to queries or keys [B, heads, tokens, head size]."""
    cos, sin = rotation
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)


def apply_tanh_gelu(x: Tensor) -> Tensor:
    """Return GELU's tanh form. A CPU's tanh is slow, so there it uses (1 + tanh u)/2 = sigmoid(2u)."""
    if x.device.type != "cpu" or x.dtype != torch.float32 or torch.compiler.is_exporting():
        return F.gelu(x, approximate="tanh")
    linear = 2 * math.sqrt(2 / math.pi)
    gate = torch.addcmul(x.new_full((), linear), x, x, value=0.044715 * linear).mul_(x).sigmoid_()
    return x * gate if torch.is_grad_enabled() else gate.mul_(x)


class StackedLinear(nn.Linear):
    """Several linear layers with the same input, fused into one matrix product."""

    def __init__(self, in_features: int, out_features: int, pieces: int) -> None:
        super().__init__(in_features, pieces * out_features)
        self.pieces = pieces


class Modulation(StackedLinear):
    """AdaLN's shifts, scales and gates, which are initialised to zero."""

    def __init__(self, width: int, pieces: int) -> None:
        super().__init__(width, width, pieces)
        init_zero_weights(self)

    def compute_modulation(self, condition: Tensor, offset: Tensor | None) -> tuple[Tensor, ...]:
        """Return each shift, scale and gate: the condition's values plus the code's offset (Eq. 9 and 12).

        The condition's values are computed once for all of an example's candidates. `offset` is
        [B, pieces · width], with a row for each candidate, and applies to every token.
        """
        values = self(F.silu(condition)).float()
        if offset is not None:
            values = repeat_for_candidates(values, offset) + offset[:, None]
        return values.chunk(self.pieces, dim=-1)


class Attention(nn.Module):
    """Multi-head self-attention, with an RMS norm on the queries and keys if `qk_norm` is set."""

    def __init__(self, width: int, num_heads: int, qk_norm: bool = False) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = StackedLinear(width, width, 3)
        self.query_norm = build_rms_norm(width // num_heads) if qk_norm else None
        self.key_norm = build_rms_norm(width // num_heads) if qk_norm else None
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the attention's output for tokens [B, tokens, width], rotated if `rotation` is given."""
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query.float()), self.key_norm(key.float())
        if rotation is not None:
            query, key = apply_rotary_embedding(query, rotation), apply_rotary_embedding(key, rotation)
        return self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class GeluMlp(nn.Module):
    """A feed-forward layer with one hidden layer and GELU."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden_width)
        self.down = nn.Linear(hidden_width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the layer's output for tokens [B, tokens, width], in the same shape."""
        return self.down(apply_tanh_gelu(self.up(tokens)))


class SwigluMlp(nn.Module):
    """A gated feed-forward layer (SwiGLU), with about as many weights as a plain one 4 times as wide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = 8 * width // 3
        self.up = StackedLinear(width, hidden_width, 2)
        self.down = nn.Linear(hidden_width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the layer's output for tokens [B, tokens, width], in the same shape."""
        gate, value = self.up(tokens).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    """A pre-norm block around any attention and feed-forward layer."""

    def __init__(self, attention: Attention, mlp: nn.Module, norm: Norm) -> None:
        super().__init__()
        self.width = attention.out.out_features
        self.attention = attention
        self.mlp = mlp
        self.norm1 = norm(self.width)
        self.norm2 = norm(self.width)


class PlainBlock(Block):
    """A block with no modulation, for a network that is conditioned by tokens."""

    def forward(self, tokens: Tensor, rotation: Rotation) -> Tensor:
        """Return tokens [B, tokens, width] after the attention and the feed-forward layer."""
        tokens = tokens + self.attention(self.norm1(tokens), rotation)
        return tokens + self.mlp(self.norm2(tokens))


class ModulatedBlock(Block):
    """An AdaLN-Zero block: a condition shifts, scales and gates the attention and the feed-forward layer."""

    def __init__(self, attention: Attention, mlp: nn.Module, norm: Norm) -> None:
        super().__init__(attention, mlp, norm)
        self.modulation = Modulation(self.width, 6)

    def forward(
        self, tokens: Tensor, condition: Tensor, offset: Tensor | None, rotation: Rotation | None = None
    ) -> Tensor:
        """Return the output [B, tokens, width]. `offset` [B, 6 · width] is added to the modulation."""
        shift_1, scale_1, gate_1, shift_2, scale_2, gate_2 = self.modulation.compute_modulation(
            condition, offset
        )
        attended = self.attention(apply_modulation(self.norm1(tokens), shift_1, scale_1), rotation)
        tokens = torch.addcmul(tokens, gate_1, attended)
        return torch.addcmul(tokens, gate_2, self.mlp(apply_modulation(self.norm2(tokens), shift_2, scale_2)))


class ModulatedHead(nn.Module):
    """The output layer: a modulated norm, and a linear layer that is initialised to zero."""

    def __init__(self, width: int, out_features: int, norm: Norm) -> None:
        super().__init__()
        self.norm = norm(width)
        self.modulation = Modulation(width, 2)
        self.out = init_zero_weights(nn.Linear(width, out_features))

    def forward(self, tokens: Tensor, condition: Tensor, offset: Tensor | None) -> Tensor:
        """Return [B, tokens, out_features]. `offset` [B, 2 · width] is added to the modulation."""
        return self.out(
            apply_modulation(self.norm(tokens), *self.modulation.compute_modulation(condition, offset))
        )


def init_zero_weights(layer: nn.Linear) -> nn.Linear:
    """Set a layer's weight and bias to zero in place, and return the layer."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def init_xavier_weights(*modules: nn.Module) -> None:
    """Initialise every linear layer but the modulations with Xavier-uniform weights and zero biases."""
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, nn.Linear) and not isinstance(layer, Modulation):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
