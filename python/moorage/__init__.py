"""A GPU worker runtime: right placement and one memory pool for every library."""

from moorage._core import Error, RequestError, __version__

__all__ = ["Error", "RequestError", "__version__"]
