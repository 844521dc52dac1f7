"""What the HTTP API calls its model, and what it lets in."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ApiOptions:
    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 * 2**20
    max_n: int = 128
