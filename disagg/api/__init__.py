"""The OpenAI HTTP API in front of a router."""

from disagg.api.options import ApiOptions
from disagg.api.server import bind, serve_http

__all__ = ["ApiOptions", "bind", "serve_http"]
