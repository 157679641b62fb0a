"""Reference implementations of the shared layers: their equations, token by token and without optimizations.

As in `torch.nn.functional`, a function is named after its layer. It takes its weights from the `module` under test.
"""

import math

import torch


def layer_norm(x, gain, bias):
    centered = x - x.mean(-1, keepdim=True)
    return centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain + bias


def norm(module, x):
    return layer_norm(x, module.weight, module.bias)


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def silu(x):
    return x * x.sigmoid()


def softplus(x):
    return (1 + x.exp()).log()


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "softplus": softplus,
    "silu": silu,
    "gelu": gelu,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "mish": lambda x: x * softplus(x).tanh(),
}


def attention_weights(scores, mask, activation="softmax"):
    if activation != "softmax":
        return ACTIVATIONS[activation](scores) * mask
    terms = scores.exp() * mask
    return terms / (terms.sum(-1, keepdim=True) + ~mask.any(-1, keepdim=True))


def token_linear(stack, index, x):
    """Apply the map of token `index` in the `PerTokenLinear` `stack` to `x`."""
    return x @ stack.weight[index] + (0 if stack.bias is None else stack.bias[index])


def target_attention(module, target, history, mask):
    query, key, value = target @ module.query.weight.T, history @ module.key.weight.T, history @ module.value.weight.T
    weights = attention_weights((query[:, None] * key).sum(-1) / math.sqrt(query.shape[-1]), mask, module.activation)
    return (weights[..., None] * value).sum(1) @ module.output.weight.T


def project(module, token_inputs):
    """Apply projector i of `module` to `token_inputs[i]`."""
    tokens = [
        layer_norm(token_linear(module.project, i, x), module.gain[i], module.shift[i])
        for i, x in enumerate(token_inputs)
    ]
    return silu(torch.stack(tokens, dim=1))


def tokenize(module, kind, x, tokens, field_width=None):
    if kind == "auto":
        return project(module, [x] * tokens)
    if kind == "field":
        return project(module.projectors, x.split(field_width, dim=1))
    if kind == "chunk":
        chunk_width = math.ceil(x.shape[1] / tokens)
        padded = torch.cat([x, x.new_zeros(len(x), tokens * chunk_width - x.shape[1])], dim=1)
        return project(module.projectors, padded.split(chunk_width, dim=1))
    fields = x.split(field_width, dim=1)
    field_groups = [
        torch.cat([fields[i] for i in field_group], dim=1) for field_group in module.order.tensor_split(tokens)
    ]
    remainder = len(fields) % tokens
    groups = [group for group in (field_groups[:remainder], field_groups[remainder:]) if group]
    return torch.cat(
        [project(tokenizer.projectors, group) for tokenizer, group in zip(module.groups, groups, strict=True)], 1
    )


def mix_tokens(x):
    _, T, D = x.shape
    slice_width = math.ceil(D / T)
    entries = [
        x[:, i, h * slice_width + j]
        for h in range(T)
        for i in range(T)
        for j in range(slice_width)
        if h * slice_width + j < D
    ]
    return torch.stack(entries, dim=1).view(-1, T, D)


def linear(module, x):
    """Apply an `nn.Linear`, or a `PerTokenLinear` token by token."""
    if module.weight.dim() == 2:
        return x @ module.weight.T + (0 if module.bias is None else module.bias)
    return torch.stack([token_linear(module, i, x[:, i]) for i in range(x.shape[1])], dim=1)


def feed_forward(module, x, activation=gelu):
    return linear(module.down, activation(linear(module.up, x)))


def gated_feed_forward(module, x):
    return linear(module.down, gelu(linear(module.gate, x)) * linear(module.up, x))


def towers(module, x):
    logits = []
    for task in range(len(module.last.weight)):
        hidden = token_linear(module.first, task, x if x.dim() == 2 else x[:, task]).relu()
        logits.append(token_linear(module.last, task, token_linear(module.second, task, hidden).relu()))
    return torch.cat(logits, dim=1)


def attention(query, key, value, heads, mask=None, activation="softmax"):
    """Compute attention head by head. `mask` broadcasts to [B, Q, N]."""
    outputs = []
    for head_query, head_key, head_value in zip(*(x.chunk(heads, dim=-1) for x in (query, key, value)), strict=True):
        scores = head_query @ head_key.mT / math.sqrt(head_query.shape[-1])
        outputs.append(
            attention_weights(scores, torch.ones_like(scores).bool() if mask is None else mask, activation) @ head_value
        )
    return torch.cat(outputs, dim=-1)
