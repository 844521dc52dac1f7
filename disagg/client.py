"""The HTTP client with which commands reach a running server."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Annotated, Any

import typer

from disagg.errors import DisaggError

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(help="The server's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="DISAGG_API_KEY", help="The server's API key.")]


def base_url(url: str) -> str:
    """Returns the address with a scheme (`http://` by default), and without the `/v1` of OpenAI clients."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def call(
    url: str, path: str, api_key: str | None, body: dict[str, Any] | None = None, timeout: float | None = 30
) -> Any:
    """Sends a GET, or a POST if there is a body (even an empty one), and returns the JSON reply."""
    target = base_url(url) + path
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    # Ignore the environment's proxy settings: a web proxy does not lead to the user's cluster.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(target, None if body is None else json.dumps(body).encode(), headers)
        with opener.open(request, timeout=timeout) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise DisaggError(f"{target} answered {error.code}: {error_message(error.read())}") from None
    except json.JSONDecodeError:
        raise DisaggError(f"{target} did not answer in JSON") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DisaggError(f"cannot reach {target}: {getattr(error, 'reason', error)}") from None


def error_message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")
