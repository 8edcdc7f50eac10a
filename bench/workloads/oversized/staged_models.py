"""Three large models take turns, as an encoder, a denoiser and a decoder do.

A step is one request: each model runs 20 times on the last one's output. `--by-hand` moves each
model to the GPU for its turn and back afterwards, as a user does when they do not fit together.
"""

import argparse

import steps
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--by-hand", action="store_true")
args = steps.begin(parser, 6)

torch.manual_seed(0)
torch.set_grad_enabled(False)
made = {"device": "cuda", "dtype": torch.bfloat16}
models = []
for _ in range(3):
    layers = [
        torch.nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True, **made)
        for _ in range(10)
    ]
    model = torch.nn.Sequential(*layers).eval()
    models.append(model.cpu() if args.by_hand else model)
request = torch.randn(4, 1024, 4096, **made)


def step() -> float:
    state = request
    for model in models:
        if args.by_hand:
            model.cuda()
        for _ in range(20):
            state = model(state + request)
        if args.by_hand:
            model.cpu()
    return float(state[..., 0].float().mean())


steps.run(step, args.steps, torch.cuda.max_memory_allocated)
