"""The DSpark drafter in PyTorch, straight from the mathematics, on top of v4_reference.py's layers. It can make one of
its MISTAKES on purpose, to show that a test would notice."""

import torch
from v4_reference import Reference

MISTAKES = (
    "the main model's final norm",
    "no router bias",
    "no sink",
    "window one short",
    "causal block",
    "confidence after the norm",
    "markov term of the first token only",
    "targets on the other side of their layers",
)


class DSpark(Reference):
    """For V4."""

    mistakes = (*MISTAKES, "the main model's collapse")
    targets_precede_layers = False
    markov = ("markov_w1", "markov_w2")

    def __init__(self, config, weights, mistake=None):
        dropped = {"no router bias": ("gate.bias", 0), "no sink": ("attn_sink", -1e9)}
        suffix, value = dropped.get(mistake, ("?", 0))
        weights = {n: w * 0 + value if n.startswith("mtp.") and n.endswith(suffix) else w for n, w in weights.items()}
        super().__init__(config, weights, mistake)

    def start(self, tokens):
        """The state that the layers pass on."""
        return self.w["embed.weight"][tokens][:, None].expand(-1, 4, -1)

    def mean(self, state):
        return state.mean(1)

    def collapsed(self, state):
        return self.collapse(state, "hc_head" if self.mistake == "the main model's collapse" else "mtp.2.hc_head")[0]

    def context(self, tokens):
        """z at every position."""
        tokens = torch.tensor(tokens)
        states = [self.start(tokens)]
        for index in range(self.c["num_hidden_layers"]):
            states.append(self.layer(states[-1], f"layers.{index}", self.c["compress_ratios"][index], tokens))
        after = self.targets_precede_layers == (self.mistake == "targets on the other side of their layers")
        means = [self.mean(states[layer + after]) for layer in self.c["dspark_target_layer_ids"]]
        return self.norm(self.project(torch.cat(means, -1), "mtp.0.main_proj"), "mtp.0.main_norm")

    def attention(self, x, name, ratio):
        """In the drafter, the block follows self.z, sees a window of it, and has no causal mask."""
        if not name.startswith("mtp."):
            return super().attention(x, name, ratio)
        at, window = torch.arange(len(self.z) + len(x)), self.c["sliding_window"] - (self.mistake == "window one short")
        seen = (at >= len(self.z) - window).expand(len(at), -1)
        if self.mistake == "causal block":
            seen = seen & (at[None] <= at[:, None])
        return super().attention(torch.cat([self.z, x]), name, 0, seen)[len(self.z) :]

    def draft(self, z, tokens):
        """The logits and the confidence of the draft after each of `tokens`, which follow the positions of z."""
        self.z, c = z, self.c
        state = self.start(torch.tensor([tokens[0]] + [c["dspark_noise_token_id"]] * (c["dspark_block_size"] - 1)))
        for index in range(3):
            state = self.layer(state, f"mtp.{index}", 0, None)
        hidden = self.collapsed(state)
        normed = self.norm(hidden, "norm" if self.mistake == "the main model's final norm" else "mtp.2.norm")
        before = [tokens[0]] * len(tokens) if self.mistake == "markov term of the first token only" else tokens
        embedded = self.w[f"mtp.2.markov_head.{self.markov[0]}.weight"][torch.tensor(before)]
        logits = self.project(normed, "head") + self.project(embedded, f"mtp.2.markov_head.{self.markov[1]}")
        features = torch.cat([normed if self.mistake == "confidence after the norm" else hidden, embedded], -1)
        return logits, self.project(features, "mtp.2.confidence_head.proj")[:, 0].sigmoid()


class DSparkV41(DSpark):
    """For a V4.1 whose layers have only a window, and no Engram. A state is the streams, and the weights with which the
    next sublayer collapses them."""

    mistakes = (*MISTAKES, "a sublayer's own weights", "the model's number of experts a token", "queries normalised")
    targets_precede_layers = True
    markov = ("embed", "head")

    def __init__(self, config, weights, mistake=None):
        if mistake == "the model's number of experts a token":
            config = config | {"dspark_num_experts_per_tok": None}
        super().__init__(config, weights, mistake)
        self.normalises_queries = mistake == "queries normalised"

    def start(self, tokens):
        return super().start(tokens), torch.eye(4)[0].expand(len(tokens), -1)

    def mean(self, state):
        return state[0].mean(1)

    def collapsed(self, state):
        streams, pre = state
        return (pre[..., None] * streams).sum(1)

    def connected(self, state, prefix, kind, sublayer):
        streams, name = state[0], f"{prefix}.hc_{kind}"
        lags = not (self.mistake == "a sublayer's own weights" and prefix.startswith("mtp."))
        updated = super().connected(streams, prefix, kind, sublayer, self.collapsed(state) if lags else None)
        return updated, self.pre(self.collapse(streams, name)[1], name)
