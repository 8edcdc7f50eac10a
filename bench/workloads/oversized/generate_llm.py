"""Generate from a Llama of about seven billion parameters, with random weights.

A step is one request: a prompt of 1,024 tokens, then 16 new ones. `--by-hand BYTES` has accelerate
keep that much of the model on the GPU and stream the rest, as a user does when it does not fit.
`--exact` uses deterministic kernels, and gives a hash of every logit in place of the words.
"""

import argparse
import hashlib
import os

import steps
import torch

# The last loads the model's code now, which is most of the time that starting takes.
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--by-hand", type=int, metavar="BYTES")
parser.add_argument("--exact", action="store_true")
args = steps.begin(parser, 6)

if args.exact:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)

torch.manual_seed(0)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16).eval()
prompt = torch.randint(32000, (1, 1024), device="cuda")
if args.by_hand:
    from accelerate import dispatch_model, infer_auto_device_map

    room = {0: args.by_hand, "cpu": 1 << 40}
    places = infer_auto_device_map(model, room, no_split_module_classes=["LlamaDecoderLayer"])
    model = dispatch_model(model.cpu(), places)
    torch.cuda.reset_peak_memory_stats()


def step() -> object:
    answer = model.generate(
        prompt,
        min_new_tokens=16,
        max_new_tokens=16,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=args.exact,
    )
    if args.exact:
        return hashlib.sha256(torch.stack(answer.logits).cpu().numpy().tobytes()).hexdigest()[:16]
    return answer.sequences[0, -16:].tolist()


steps.run(step, args.steps, torch.cuda.max_memory_allocated)
