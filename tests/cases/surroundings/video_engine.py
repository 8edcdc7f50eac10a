"""A program uses an engine of the GPU whose work passes no CUDA stream, such as the video encoder.

Right: no page moves from then on, and sleep names the engine. A sleeper wakes before it starts.
"""

import os

from common import C, Cuda, MiB, case, change_driver, command, expect, library, run

ENGINES = {
    "NVENC": ("libnvidia-encode.so.1", "NvEncodeAPICreateInstance"),
    "NVDEC": ("libnvcuvid.so.1", "cuvidCreateDecoder"),
    "OptiX": ("libnvoptix.so.1", "optixQueryFunctionTable"),
}


def expect_to_stay(cuda, address, engine):
    held = cuda.on_gpu()
    words = command("sleep")
    expect(engine in words, f"sleep said: {words}")
    expect(held >= 64 * MiB and cuda.on_gpu() == held, "pages have left the GPU")
    expect(cuda.read(address) == 7, "the block has changed")


def starts_while_asleep():
    engine = os.environ["ENGINE"]
    cuda, (name, function) = Cuda(), ENGINES[engine]
    address = cuda.allocate(64 * MiB, 7)
    expect("asleep" in command("sleep"), "it cannot sleep even before it has an engine")
    getattr(C.CDLL(name), function)()
    expect_to_stay(cuda, address, engine)


def links_against_it():
    cuda = Cuda()
    address = cuda.allocate(64 * MiB, 7)
    command("sleep")
    command("wake")
    C.CDLL("libplayer.so").play()
    expect_to_stay(cuda, address, "NVDEC")


def feeds_graphics():
    cuda = Cuda()
    address = cuda.allocate(64 * MiB, 7)
    cuda.cuEGLStreamProducerConnect(None, None, 640, 480)
    expect_to_stay(cuda, address, "graphics")


def main():
    built = {
        key: library(name, f"int {it}() {{ return 0; }}") for key, (name, it) in ENGINES.items()
    }
    player = "int cuvidCreateDecoder(void); int play() { return cuvidCreateDecoder(); }"
    library("libplayer.so", player, built["NVDEC"])
    for engine in ENGINES:
        run(starts_while_asleep, ENGINE=engine)
    run(links_against_it)
    change_driver(
        "int cuEGLStreamProducerConnect(void* to, void* stream, int x, int y) { return 0; }"
    )
    run(feeds_graphics)


case(main)
