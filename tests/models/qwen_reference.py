"""Qwen-VL's forward pass for one row, as formulas over the published tensors. It shares no code with the package."""

import base64
import math

import numpy as np
import tiktoken
import torch
import torch.nn.functional as F
from PIL import Image

from tests.models.tiny import config_of, tensors_of

MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)


def attention(query, key, value, causal=False):
    """On (tokens, heads, size)."""
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    if causal:
        scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)


def grown(table, side):
    old = math.isqrt(len(table))
    grid = F.interpolate(table.view(1, old, old, -1).permute(0, 3, 1, 2), (side, side), mode="bicubic")
    return grid.permute(0, 2, 3, 1).reshape(side * side, -1)


def dequantized(qweight, qzeros, scales, g_idx):
    inputs = torch.arange(len(g_idx))
    outputs = torch.arange(scales.shape[1])
    codes = (qweight[inputs // 8] >> (4 * (inputs % 8))[:, None]) & 15
    zeros = (qzeros[:, outputs // 8] >> (4 * (outputs % 8))) & 15
    return (scales[g_idx].float() * (codes - zeros[g_idx] - 1)).half().float().T


class Qwen:
    def __init__(self, folder):
        self.config = config_of(folder)
        self.tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors_of(folder).items()}
        tokens = [base64.b64decode(line.split()[0]) for line in (folder / "qwen.tiktoken").read_text().splitlines()]
        ranks = {token: rank for rank, token in enumerate(tokens)}
        # The tests' texts are words, digits, colons and newlines.
        self.words = tiktoken.Encoding("words", pat_str=r" ?[a-zA-Z]+|\n+|.", mergeable_ranks=ranks, special_tokens={})

    def __getitem__(self, name):
        return self.tensors[name].float()

    def linear(self, x, name):
        packed = [self.tensors.get(f"{name}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")]
        weight = self[f"{name}.weight"] if packed[0] is None else dequantized(*packed)
        return x @ weight.T + self.tensors.get(f"{name}.bias", 0)

    def rms(self, x, name):
        return self[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def norm(self, x, name):
        return F.layer_norm(x, x.shape[-1:], self[f"visual.{name}.weight"], self[f"visual.{name}.bias"], 1e-6)

    def encode_images(self, image):
        visual = self.config["visual"]
        pixels = (np.asarray(image.resize((visual["image_size"],) * 2, Image.BICUBIC)) / 255 - MEAN) / STD
        x = F.conv2d(torch.tensor(pixels).float().permute(2, 0, 1), self["visual.conv1.weight"], stride=14)
        side = x.shape[-1]
        x = self.norm(x.flatten(1).T + grown(self["visual.positional_embedding"], side), "ln_pre")
        for block in (f"transformer.resblocks.{index}" for index in range(visual["layers"])):
            mixed = self.linear(self.norm(x, f"{block}.ln_1"), f"visual.{block}.attn.in_proj")
            attended = attention(*mixed.view(len(x), visual["heads"], 3, -1).unbind(2))
            x = x + self.linear(attended, f"visual.{block}.attn.out_proj")
            inner = F.gelu(self.linear(self.norm(x, f"{block}.ln_2"), f"visual.{block}.mlp.c_fc"))
            x = x + self.linear(inner, f"visual.{block}.mlp.c_proj")
        x = self.norm(self.linear(x, "visual.attn_pool.kv_proj"), "attn_pool.ln_kv")
        places = self["visual.attn_pool.pos_embed"]
        inputs = (self.norm(self["visual.attn_pool.query"], "attn_pool.ln_q") + places, x + grown(places, side), x)
        weights, biases = (self[f"visual.attn_pool.attn.in_proj_{part}"].chunk(3) for part in ("weight", "bias"))
        attended = attention(*(y.view(len(y), -1, 128) for y in map(F.linear, inputs, weights, biases)))
        return self.norm(self.linear(attended, "visual.attn_pool.attn.out_proj"), "ln_post") @ self["visual.proj"]

    def embeddings(self, images, text):
        table = self["wte.weight"]
        parts = []
        for number, image in enumerate(images, 1):
            start = self.config["visual"]["image_start_id"]
            parts += [table[[*self.words.encode(f"Picture {number}: "), start]], self.encode_images(image)]
            parts += [table[[start + 1, *self.words.encode("\n")]]]
        return torch.cat([*parts, table[self.words.encode(text)]])[: self.config["max_position_embeddings"]]

    def states(self, x):
        count = len(x)
        heads = self.config["num_attention_heads"]
        trained = self.config["seq_length"]
        size = x.shape[1] // heads
        places = torch.arange(count)[:, None, None]
        alpha = max(1, 2 ** (math.ceil(math.log2(count / trained)) + 1) - 1)
        angles = places * (10000 * alpha ** (size / (size - 2))) ** (-2 * torch.arange(size // 2) / size)

        def turned(y):
            spun = torch.complex(*y.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([spun.real, spun.imag], -1)

        for block in (f"h.{index}" for index in range(self.config["num_hidden_layers"])):
            mixed = self.linear(self.rms(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
            query, key, value = mixed.view(count, 3, heads, size).unbind(1)
            query = turned(query) * ((places + 1).log() / math.log(trained)).clamp(min=1)
            x = x + self.linear(attention(query, turned(key), value, causal=True), f"{block}.attn.c_proj")
            y = self.rms(x, f"{block}.ln_2")
            gated = self.linear(y, f"{block}.mlp.w1") * F.silu(self.linear(y, f"{block}.mlp.w2"))
            x = x + self.linear(gated, f"{block}.mlp.c_proj")
        return self.rms(x, "ln_f")

    def __call__(self, images, text):
        return {"mean": self.states(self.embeddings(images, text)).mean(0).numpy()}
