"""GPT-2 and ResNet-50 with random weights and inputs. The program knows nothing of moorage.

For each line on standard input it runs one round and prints a line of JSON, so that a benchmark
can take turns between several processes. Every round sees the same shapes, in a new order.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import transformers

Round = Callable[[], list[torch.Tensor]]


def training(
    model: torch.nn.Module, loss_of: Callable[[int], torch.Tensor], sizes: list[int]
) -> Round:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(size: int) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(size)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    order = random.Random(1)
    return lambda: [step(size) for size in order.sample(sizes, len(sizes))]


def be_deterministic() -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def gpt2(layers: int = 12) -> torch.nn.Module:
    be_deterministic()
    config = transformers.GPT2Config(n_layer=layers, use_cache=False)
    return transformers.GPT2LMHeadModel(config).cuda()


def gpt2_training(model: torch.nn.Module, lengths: list[int]) -> Round:
    def loss_of(length: int) -> torch.Tensor:
        tokens = torch.randint(50257, (12, length), device="cuda")
        return model(input_ids=tokens, labels=tokens).loss

    return training(model, loss_of, lengths)


def gpt2_train() -> Round:
    lengths = random.Random(0).choices(range(384, 769, 8), k=16)
    return gpt2_training(gpt2(), lengths)


def gpt2_compiled() -> Round:
    return gpt2_training(torch.compile(gpt2(layers=4)), [768] * 24)


def gpt2_generate() -> Round:
    model = gpt2().eval()

    def generate() -> list[torch.Tensor]:
        prompt = torch.randint(50257, (32, 128), device="cuda")
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=48,
            min_new_tokens=48,
            pad_token_id=0,
            use_cache=True,
        )
        return list(tokens[:, 128:].double().sum(dim=0))

    return generate


def resnet50_training() -> Round:
    config = transformers.ResNetConfig(num_labels=1000)
    model = transformers.ResNetForImageClassification(config).cuda()

    def loss_of(batch: int) -> torch.Tensor:
        images = torch.randn(batch, 3, 224, 224, device="cuda")
        return model(images, labels=torch.randint(1000, (batch,), device="cuda")).loss

    return training(model, loss_of, [96] * 10)


def resnet50() -> Round:
    torch.backends.cudnn.benchmark = True
    return resnet50_training()


def resnet50_deterministic() -> Round:
    be_deterministic()
    return resnet50_training()


def main() -> None:
    torch.manual_seed(0)
    jobs = (gpt2_train, gpt2_compiled, gpt2_generate, resnet50, resnet50_deterministic)
    run_round = {job.__name__: job for job in jobs}[sys.argv[1]]()
    for _ in sys.stdin:
        torch.cuda.synchronize()
        start = time.perf_counter()
        results = run_round()
        torch.cuda.synchronize()
        report = {
            "step_s": (time.perf_counter() - start) / len(results),
            "results": [result.item() for result in results],
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "driver_calls": torch.cuda.memory_stats()["num_device_alloc"],
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
