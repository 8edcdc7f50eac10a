"""Train a Llama of about a billion parameters, with random weights and tokens.

`--by-hand offload` keeps saved activations on the host, and `--by-hand checkpoint` recomputes them:
the two edits that a user makes when this does not fit. `--exact` uses deterministic kernels, so
that every loss can be compared in full.
"""

import argparse
import contextlib
import os

import steps
import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--by-hand", choices=["offload", "checkpoint"])
parser.add_argument("--exact", action="store_true")
args = steps.begin(parser, 8)

if args.exact:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)

torch.manual_seed(0)
config = LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=16, num_attention_heads=16
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).train()
if args.by_hand == "checkpoint":
    model.gradient_checkpointing_enable()
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
saving = contextlib.nullcontext()
if args.by_hand == "offload":
    saving = torch.autograd.graph.save_on_cpu(pin_memory=True)


def step() -> float:
    tokens = torch.randint(config.vocab_size, (args.batch, 2048), device="cuda")
    with saving, torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return float(loss.item())


steps.run(step, args.steps, torch.cuda.max_memory_allocated)
