"""Lets device arrays travel between workers, and to the client, where Dask alone cannot.

What Dask's serializers decline goes by pickle, which any receiver can read.
"""

import contextlib
import copyreg
import importlib
import sys
from typing import Any

from dask.sizeof import sizeof
from distributed.protocol import cuda_deserialize, cuda_serialize, dask_deserialize, dask_serialize

import moorage
from moorage.dask._arrays import is_plain_tensor, reduce_buffer


def register() -> None:
    copyreg.pickle(moorage.Buffer, _pickle_buffer)
    sizeof.register(moorage.Buffer, lambda buffer: buffer.nbytes)
    for registry in (dask_serialize, dask_deserialize, cuda_serialize, cuda_deserialize):
        registry.register_lazy("cupy", _register_cupy)
    for registry in (dask_serialize, dask_deserialize, sizeof):
        registry.register_lazy("torch", _register_torch)
    if "distributed.protocol.torch" in sys.modules:
        _register_torch()


def _pickle_buffer(buffer: moorage.Buffer) -> Any:
    # As bytes, because the protocol in use is not known here, and only the newest takes buffers.
    rebuild, (kind, host, library), state = reduce_buffer(buffer)
    return rebuild, (kind, bytes(host), library), state


def _register_cupy() -> None:
    with contextlib.suppress(ImportError):  # Dask's serializer for CuPy needs Numba.
        importlib.import_module("distributed.protocol.cupy")


def _register_torch() -> None:
    torch = importlib.import_module("torch")
    stock = importlib.import_module("distributed.protocol.torch")
    dask_serialize.register(torch.Tensor, _or_pickle(stock.serialize_torch_Tensor))
    dask_serialize.register(torch.nn.Parameter, _or_pickle(stock.serialize_torch_Parameters))
    sizeof.register(torch.Tensor, _size_of_tensor)


def _or_pickle(stock: Any) -> Any:
    """Dask sends a tensor through NumPy, which fails on a GPU and for types such as bfloat16."""

    def serialize(tensor: Any) -> Any:
        try:
            tensor.detach().numpy()
        except (TypeError, RuntimeError):
            raise NotImplementedError from None
        return stock(tensor)

    return serialize


def _size_of_tensor(tensor: Any) -> int:
    plain = is_plain_tensor(tensor)
    return int(tensor.numel() * tensor.element_size()) if plain else sys.getsizeof(tensor)
