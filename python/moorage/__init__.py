"""A GPU worker runtime: right placement and one memory pool for every library."""

from moorage._core import Error, RequestError, __version__
from moorage._pool import Buffer, record_stream, stats, trim

__all__ = ["Buffer", "Error", "RequestError", "__version__", "record_stream", "stats", "trim"]
