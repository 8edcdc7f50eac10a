"""A PyTorch server for bench/sharing.py. Each line of its input is a request, with arguments.

The model is a chain of large matrices, and an answer is one replay of a captured graph. Only
`figures` knows of moorage.
"""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

WIDTH = 8192
GiB = 1 << 30


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - began


class Server:
    cache: Sequence[torch.Tensor] = ()

    def warm_up(self) -> None:
        """Have the libraries take the memory that they need for themselves, and keep no other."""
        values = torch.randn(1024, 1024, device="cuda", dtype=torch.half)
        (values @ values).tanh().sum().item()
        torch.cuda.empty_cache()

    def load(self, size: int) -> int:
        """Gives the model's true size in bytes."""
        torch.manual_seed(0)
        layers: list[torch.nn.Module] = []
        for _ in range(size // (2 * WIDTH * WIDTH)):
            layer = torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=torch.half)
            layer.weight.data.normal_(std=1.5 / WIDTH**0.5)
            layers += [layer, torch.nn.Tanh()]
        self.model = torch.nn.Sequential(*layers).requires_grad_(False)
        self.question = torch.randn(8, WIDTH, device="cuda", dtype=torch.half)
        self.model(self.question)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.answer = self.model(self.question)
        return sum(weight.nbytes for weight in self.model.parameters())

    def keep_cache(self, size: int) -> None:
        """As a model server's, which is mostly unused."""
        self.cache = [torch.zeros(size // 32, dtype=torch.uint8, device="cuda") for _ in range(32)]

    def ask(self) -> dict[str, Any]:
        seconds = timed(self.graph.replay)
        found = self.answer.cpu()
        assert found.isfinite().all() and found.std() > 0.1
        self.answer.zero_()
        for layer in self.cache:
            layer[:4096].add_(1)
        torch.cuda.synchronize()
        digest = hashlib.sha256(found.numpy().tobytes()).hexdigest()
        return {"seconds": seconds, "digest": digest}

    def multiply(self) -> None:
        """Through cuBLAS, outside the graph."""
        assert self.model(self.question).std() > 0.1

    def wait(self) -> None:
        torch.cuda.synchronize()

    def by_hand(self) -> list[float]:
        """The graph is useless afterwards, since the weights have new addresses."""
        return [timed(self.model.cpu), timed(self.model.cuda)]

    def use_and_free(self, size: int) -> None:
        pieces = [torch.ones(GiB, dtype=torch.uint8, device="cuda") for _ in range(size // GiB)]
        del pieces
        torch.cuda.synchronize()

    def small_steps(self) -> float:
        """Seconds for an allocation, a launch and a free."""
        values = torch.ones(8, device="cuda")
        return timed(lambda: [(values + 1).shape for _ in range(20_000)]) / 20_000

    def thread_seconds(self, prefix: str) -> float:
        """The CPU time of the threads whose names begin so."""
        ticks = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # It has ended.
                fields = (task / "stat").read_text().split()
                if fields[1].startswith(f"({prefix}"):
                    ticks.append(int(fields[13]) + int(fields[14]))
        assert ticks, "there is no such thread"
        return sum(ticks) / os.sysconf("SC_CLK_TCK")

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info()[1]

    def leave(self, size: int) -> None:
        """Take all but `size` bytes of the GPU, as a stranger would."""
        self.ballast = None
        self.ballast = torch.empty(max(self.free_bytes() - size, 0), dtype=torch.uint8, device=0)

    def link(self) -> dict[str, float]:
        """Bytes a second between pinned memory and the GPU; `both` is each way, at once."""
        host = [torch.empty(GiB // 2, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        device = [piece.cuda() for piece in host]
        ways = {"out": (host[0], device[0]), "in": (device[1], host[1])}
        streams = {way: torch.cuda.Stream() for way in ways}

        def copy(*chosen: str) -> None:
            for way in chosen * 8:
                with torch.cuda.stream(streams[way]):
                    ways[way][0].copy_(ways[way][1], non_blocking=True)

        def rate(*chosen: str) -> float:
            return 4 * GiB / min(timed(lambda: copy(*chosen)) for _ in range(2))

        return {"out": rate("out"), "in": rate("in"), "both": rate("out", "in")}

    def figures(self) -> Any:
        import moorage

        return moorage.stats()


def main() -> None:
    server = Server()
    torch.ones(1, device="cuda").item()
    print("null", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(server, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
