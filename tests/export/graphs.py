"""Graphs as other people make them, and ways to build ours without the gate."""

import warnings

import torch
import transformers as tf

from featurestore.engine.onnx.graph.build import ExportSpec, write_graph
from featurestore.engine.onnx.plans import read_plan
from tests.engine.tiny import TEXT, builder, checkpoint, opened, tokenizer


@builder
def bare_bert():
    """It adds no start or end token, so that a row can be one token long."""
    return tf.BertModel(tf.BertConfig(**TEXT, max_position_embeddings=64)), tokenizer("$A")


@builder
def huge_bert():
    """Its 2.3 GB are nearly all embeddings, so that it costs little to run."""
    config = tf.BertConfig(**TEXT | {"vocab_size": 9_000_000}, max_position_embeddings=64)
    return tf.BertModel(config), tokenizer("<s> $A </s>")


class Encoder(torch.nn.Module):
    def __init__(self, name, damage):
        super().__init__()
        self.network = tf.AutoModel.from_pretrained(checkpoint(name), attn_implementation="eager")
        self.damage = damage

    def forward(self, input_ids, attention_mask, token_type_ids):
        mask = (1.0 - attention_mask[:, None, None, :]) * -1e4
        states = self.network.embeddings(input_ids, token_type_ids)
        return self.damage(lambda mask: self.network.encoder(states, mask)[0], mask)


def foreign_graph(name, file, damage=lambda run, mask: run(mask), dynamic=True):
    """With the inputs and the output that Optimum gives a BERT, by the tracer that it uses, at an old opset."""
    names = ["input_ids", "attention_mask", "token_type_ids"]
    ones = torch.ones(2, 5, dtype=torch.int64)
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in [*names, "last_hidden_state"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Encoder(name, damage).eval(),
            (ones, ones.clone(), ones * 0),
            file,
            input_names=names,
            output_names=["last_hidden_state"],
            dynamic_axes=axes if dynamic else None,
            opset_version=14,
            dynamo=False,
        )
    return file


def half_graph(name, part, provider, folder):
    """What the A100's plan makes of a tiny model. Gives the model, the plan and the graph's file."""
    model = opened(name, precision="fp16")
    plan = read_plan("a100").changed(provider)
    return model, plan, write_graph(model, ExportSpec(*part), plan, 64, folder)
