"""Inference on four streams with requests of random size, whose results a fifth stream gathers."""

import random

import torch

torch.manual_seed(0)
torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a kernel for every shape.
layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4).cuda().half().eval()
streams = [torch.cuda.Stream() for _ in range(4)]
total = torch.zeros(1024, device="cuda")
sizes = random.Random(0)
torch.cuda.synchronize()

in_flight = []
with torch.no_grad():
    for request in range(400):
        stream = streams[request % len(streams)]
        with torch.cuda.stream(stream):
            shape = (sizes.randint(1, 32), sizes.randint(16, 512), 1024)
            in_flight.append((stream, model(torch.randn(shape, device="cuda", dtype=torch.half))))
        if len(in_flight) == 16:
            source, result = in_flight.pop(sizes.randrange(16))
            torch.cuda.current_stream().wait_stream(source)
            result.record_stream(torch.cuda.current_stream())
            total += result.float().mean(dim=(0, 1))
print(total.norm().item())
