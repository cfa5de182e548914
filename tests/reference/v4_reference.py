"""DeepSeek-V4 and its drafter in PyTorch, straight from the mathematics: in float32, a whole sequence at once, and with
no cache and no rounding. It can make one of MISTAKES on purpose, to show that a test would notice."""

import math

import torch
from torch.nn.functional import linear, silu, softplus

MISTAKES = (
    "yarn's gain in the scores",
    "yarn's gain in the rotation",
    "entries rotated to their last position",
    "one rope table",
    "yarn in window layers",
    "half-split rope",
    "output left rotated",
    "post without its 2",
    "mixing matrix transposed",
    "shared expert unclamped",
    "routed experts unclamped",
    "bias in the weights",
    "hash layers routed by score",
    "sink scaled",
    "every entry attended",
)
DRAFTER_MISTAKES = ("hnorm over all streams", "norms swapped", "projections swapped", "the main model's hc_head")


class Reference:
    normalises_queries = True

    def __init__(self, config, weights, mistake=None):
        """`weights` are dequantised, under their published names."""
        self.c, self.w, self.mistake = config, weights, mistake

    def norm(self, x, name=None):
        x = x * (x.square().mean(-1, keepdim=True) + self.c["rms_norm_eps"]).rsqrt()
        return x * self.w[f"{name}.weight"] if name else x

    def project(self, x, name):
        return linear(x, self.w[f"{name}.weight"])

    def frequencies(self, ratio):
        c, yarn = self.c, self.c["rope_scaling"]
        compresses = ratio or self.mistake == "one rope table"
        theta, dim = c["compress_rope_theta" if compresses else "rope_theta"], c["qk_rope_head_dim"]
        pairs = torch.arange(dim // 2, dtype=torch.float64)
        plain = theta ** (-2 * pairs / dim)
        if not compresses and self.mistake != "yarn in window layers":
            return plain.float()
        low, high = (
            dim / 2 * math.log(yarn["original_max_position_embeddings"] / (2 * math.pi * yarn[beta]), theta)
            for beta in ("beta_fast", "beta_slow")
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), dim - 1)
        slowed = ((pairs - low) / (high - low)).clamp(0, 1)
        return (plain * (1 - slowed + slowed / yarn["factor"])).float()

    def yarn_gain(self, ratio, mistake):
        return 1 + 0.1 * math.log(self.c["rope_scaling"]["factor"]) if ratio and self.mistake == mistake else 1

    def rotate(self, x, positions, ratio):
        """x is [position][head][width]."""
        dim = self.c["qk_rope_head_dim"]
        angles = positions[:, None, None] * self.frequencies(ratio)
        turn = torch.polar(torch.full_like(angles, self.yarn_gain(ratio, "yarn's gain in the rotation")), angles)
        tail = x[..., -dim:]
        if self.mistake == "half-split rope":
            turned = torch.complex(*tail.chunk(2, -1)) * turn
            return torch.cat([x[..., :-dim], turned.real, turned.imag], -1)
        turned = torch.complex(tail[..., 0::2], tail[..., 1::2]) * turn
        return torch.cat([x[..., :-dim], torch.view_as_real(turned).flatten(-2)], -1)

    def entries(self, x, name, ratio):
        blocks, channels = len(x) // ratio, self.w[f"{name}.ape"].shape[1]
        value, gate = (
            self.project(x[: blocks * ratio], f"{name}.{part}").view(blocks, ratio, channels)
            for part in ("wkv", "wgate")
        )
        gate = gate + self.w[f"{name}.ape"]

        def overlapped(t, absent):
            for_next, for_own = t.chunk(2, -1)
            earlier = for_next.roll(1, 0)
            earlier[:1] = absent
            return torch.cat([earlier, for_own], 1)

        if ratio == 4:
            value, gate = overlapped(value, 0), overlapped(gate, -math.inf)
        entry = self.norm((gate.softmax(1) * value).sum(1), f"{name}.norm")
        shift = ratio - 1 if self.mistake == "entries rotated to their last position" else 0
        return self.rotate(entry[:, None], torch.arange(blocks) * ratio + shift, ratio)[:, 0]

    def chosen(self, x, latent, name, visible):
        queries = self.project(latent, f"{name}.wq_b").view(len(x), self.c["index_n_heads"], -1)
        products = self.rotate(queries, torch.arange(len(x)), 4) @ self.entries(x, f"{name}.compressor", 4).T
        scores = (products.relu() * self.project(x, f"{name}.weights_proj")[..., None]).sum(1)
        order = scores.masked_fill(~visible, -math.inf).argsort(dim=1, descending=True, stable=True)
        return visible & (order.argsort(1) < self.c["index_topk"])

    def attention(self, x, name, ratio, seen=None):
        """`seen` replaces the mask of the window."""
        c, at = self.c, torch.arange(len(x))
        latent = self.norm(self.project(x, f"{name}.wq_a"), f"{name}.q_norm")
        queries = self.project(latent, f"{name}.wq_b").view(len(x), -1, c["head_dim"])
        queries = self.rotate(self.norm(queries) if self.normalises_queries else queries, at, ratio)
        keys = self.rotate(self.norm(self.project(x, f"{name}.wkv"), f"{name}.kv_norm")[:, None], at, ratio)[:, 0]
        if seen is None:
            seen = (at[None] <= at[:, None]) & (at[None] > at[:, None] - c["sliding_window"])
        if ratio:
            entries = self.entries(x, f"{name}.compressor", ratio)
            visible = torch.arange(len(entries))[None] < (at[:, None] + 1) // ratio
            if ratio == 4 and self.mistake != "every entry attended":
                visible = self.chosen(x, latent, f"{name}.indexer", visible)
            keys, seen = torch.cat([keys, entries]), torch.cat([seen, visible], 1)
        scale = c["head_dim"] ** -0.5 * self.yarn_gain(ratio, "yarn's gain in the scores") ** 2
        scores = (scale * queries @ keys.T).masked_fill(~seen[:, None], -math.inf)
        sinks = self.w[f"{name}.attn_sink"] * (scale if self.mistake == "sink scaled" else 1)
        out = torch.cat([scores, sinks[:, None].expand(len(x), -1, 1)], -1).softmax(-1)[..., :-1] @ keys
        if self.mistake != "output left rotated":
            out = self.rotate(out, -at, ratio)
        groups = self.w[f"{name}.wo_a.weight"].view(c["o_groups"], c["o_lora_rank"], -1)
        out = torch.einsum("tgi,goi->tgo", out.reshape(len(x), c["o_groups"], -1), groups)
        return self.project(out.flatten(1), f"{name}.wo_b")

    def expert(self, x, name, unclamped):
        limit = math.inf if self.mistake == unclamped else self.c["swiglu_limit"]
        gate, up = self.project(x, f"{name}.w1"), self.project(x, f"{name}.w3")
        return self.project(silu(gate.clamp(max=limit)) * up.clamp(-limit, limit), f"{name}.w2")

    def experts(self, x, name, tokens):
        c = self.c
        scores = softplus(self.project(x, f"{name}.gate")).sqrt()
        keys = scores + self.w.get(f"{name}.gate.bias", 0)
        top_k = name.startswith("mtp.") and c.get("dspark_num_experts_per_tok") or c["num_experts_per_tok"]
        picks = keys.topk(top_k).indices
        if f"{name}.gate.tid2eid" in self.w and self.mistake != "hash layers routed by score":
            picks = self.w[f"{name}.gate.tid2eid"][tokens]
        picked = (keys if self.mistake == "bias in the weights" else scores).gather(1, picks)
        picked = c["routed_scaling_factor"] * picked / picked.sum(1, keepdim=True)
        shares = torch.zeros_like(scores).scatter_add(1, picks, picked)
        out = self.expert(x, f"{name}.shared_experts", "shared expert unclamped")
        for e in range(scores.shape[1]):
            out += shares[:, e, None] * self.expert(x, f"{name}.experts.{e}", "routed experts unclamped")
        return out

    def collapse(self, streams, name):
        """Returns the mixture of the streams, and all the numbers that the connection makes of them."""
        numbers = linear(self.norm(streams.flatten(1)), self.w[f"{name}_fn"])
        return (self.pre(numbers, name)[..., None] * streams).sum(1), numbers

    def pre(self, numbers, name):
        return (self.w[f"{name}_scale"][0] * numbers[:, :4] + self.w[f"{name}_base"][:4]).sigmoid() + self.c["hc_eps"]

    def connected(self, streams, prefix, kind, sublayer, x=None):
        """`x` replaces the connection's own mixture as the sublayer's input."""
        name, eps = f"{prefix}.hc_{kind}", self.c["hc_eps"]
        own, numbers = self.collapse(streams, name)
        scale, base = self.w[f"{name}_scale"], self.w[f"{name}_base"]
        post = (scale[1] * numbers[:, 4:8] + base[4:8]).sigmoid() * (1 if self.mistake == "post without its 2" else 2)
        carry = (scale[2] * numbers[:, 8:] + base[8:]).view(-1, 4, 4).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.c["hc_sinkhorn_iters"] - 1):
            carry = carry / (carry.sum(axis, keepdim=True) + eps)
        y = sublayer(self.norm(own if x is None else x, f"{prefix}.{kind}_norm"), f"{prefix}.{kind}")
        return (
            post[..., None] * y[:, None] + (carry if self.mistake == "mixing matrix transposed" else carry.mT) @ streams
        )

    def layer(self, streams, prefix, ratio, tokens):
        streams = self.connected(streams, prefix, "attn", lambda x, name: self.attention(x, name, ratio))
        return self.connected(streams, prefix, "ffn", lambda x, name: self.experts(x, name, tokens))

    def streams(self, tokens):
        """As they leave the last layer."""
        tokens = torch.tensor(tokens)
        streams = self.w["embed.weight"][tokens][:, None].expand(-1, 4, -1)
        for index in range(self.c["num_hidden_layers"]):
            streams = self.layer(streams, f"layers.{index}", self.c["compress_ratios"][index], tokens)
        return streams

    def logits(self, streams, prefix=""):
        mixed, _ = self.collapse(
            streams, "hc_head" if self.mistake == "the main model's hc_head" else f"{prefix}hc_head"
        )
        return self.project(self.norm(mixed, f"{prefix}norm"), "head")

    def draft_input(self, tokens, before):
        """Each token goes with the streams of the position before it."""
        first, second = "he" if self.mistake == "projections swapped" else "eh"
        enorm, hnorm = (f"mtp.0.{letter}norm" for letter in ("he" if self.mistake == "norms swapped" else "eh"))
        embedding = self.norm(self.w["embed.weight"][torch.tensor(tokens)], enorm)
        if self.mistake == "hnorm over all streams":
            before = self.norm(before.flatten(1)).view_as(before) * self.w[f"{hnorm}.weight"]
        else:
            before = self.norm(before, hnorm)
        return self.project(embedding, f"mtp.0.{first}_proj")[:, None] + self.project(before, f"mtp.0.{second}_proj")

    def draft_logits(self, tokens, streams, drafts):
        """For the token after `tokens`, and then after each of `drafts`. As in latentd, position 0 holds zeros."""
        inputs = torch.cat([torch.zeros_like(streams[:1]), self.draft_input(tokens[1:], streams[: len(tokens) - 1])])
        outputs = self.layer(inputs, "mtp.0", 0, None)
        for draft in drafts:
            inputs = torch.cat([inputs, self.draft_input([draft], outputs[-1:])])
            outputs = self.layer(inputs, "mtp.0", 0, None)
        return self.logits(outputs[len(tokens) - 1 :], "mtp.0.")
