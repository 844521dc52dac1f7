"""Access control: API keys, CORS and TLS."""

import base64
import contextlib
import functools
import hashlib
import hmac
import ssl

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from disagg.api.errors import WrongKeyError
from disagg.api.reply import ID_HEADERS, VERSION_HEADER
from disagg.errors import DisaggError
from disagg.settings.options import FrontEndOptions
from disagg.settings.specs import ApiKeys

_OPEN_PATHS = ("/health", "/metrics", "/version")  # for probes and scrapers, as in vLLM


def authorize(path: str, headers: Headers, keys: ApiKeys) -> str:
    """Checks the request's API key, and returns the caller's tenant.

    The tenant is a prefix of each of the caller's cache salts, and is "" unless there are several client
    keys. The admin key opens every route.
    """
    if path in _OPEN_PATHS:
        return ""
    key = next((key for key in (keys.admin, *keys.clients) if key and _has(headers, key)), None)
    if keys.clients and not key:
        raise WrongKeyError
    return _tenant(key) if key and len(set(keys.clients)) > 1 else ""


def require_admin(headers: Headers, keys: ApiKeys) -> None:
    """Raises if the server has an admin key, and the request lacks it."""
    if keys.admin and not _has(headers, keys.admin):
        raise HTTPException(403, "this route needs the server's --admin-key")


def _has(headers: Headers, key: str) -> bool:
    """Returns whether a request has the key: as a bearer token, in `x-api-key`, or as HTTP Basic's password.

    Basic is for clients that take nothing but a URL, which can then begin with `user:key@`.
    """
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [headers.get("x-api-key", "").strip().encode("latin-1")]
    if scheme.lower() == "bearer":
        given.append(token.strip().encode("latin-1"))
    elif scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            given.append(base64.b64decode(token).partition(b":")[2])
    return any(hmac.compare_digest(each, key.encode()) for each in given)


@functools.cache
def _tenant(key: str) -> str:
    """Returns the tenant name for an API key, which is the same in every front end.

    The router and the stores see this name, so the hash is deliberately slow.
    """
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"disagg prefix cache", 20_000, 16).hex() + ":"


def across_origins(app: ASGIApp, options: FrontEndOptions) -> ASGIApp:
    """Wraps `app` in CORS middleware, if the options allow any origin."""
    if not options.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods or ["*"],
        allow_headers=options.allowed_headers or ["*"],
        allow_credentials=options.allow_credentials,
        expose_headers=[*ID_HEADERS, VERSION_HEADER],
    )


def tls_context(options: FrontEndOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context, step = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "ssl_certfile and ssl_keyfile"
    try:
        # With no password, OpenSSL would ask the terminal for one.
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
        step, context.verify_mode = "ssl_ca_certs", ssl.VerifyMode(options.ssl_cert_reqs)
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
        step = "ssl_ciphers"
        if options.ssl_ciphers:
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise DisaggError(f"cannot use {step}: {error}") from None
    return context
