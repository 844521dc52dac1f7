"""Reads a trace, which is a JSON Lines file with one request on each line."""

import io
import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, StrictInt, ValidationError

from disagg.bench.serve.results import first_problem
from disagg.errors import DisaggError


class Arrival(BaseModel):
    at: float = Field(allow_inf_nan=False)  # when the request is sent, in seconds
    max_tokens: int = Field(ge=1)
    prompt: Annotated[str | list[StrictInt], Field(min_length=1)] | None = None
    prompt_tokens: int | None = Field(None, ge=1)  # the length of a random prompt, in place of `prompt`


def read_trace(path: Path) -> list[Arrival]:
    """Returns a trace's requests in order of time, shifted so that the first arrives at 0."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise DisaggError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DisaggError(f"{path} line {line}: not UTF-8; save the file as UTF-8") from None
    arrivals = []
    for number, row in enumerate(io.StringIO(text, newline=None), 1):
        if not row.strip():
            continue
        try:
            arrival = Arrival.model_validate_json(row.strip())
        except ValidationError as error:
            problem = first_problem(error).replace("line 1 ", "")
            raise DisaggError(f"{path} line {number}: {problem}") from None
        if (arrival.prompt is None) == (arrival.prompt_tokens is None):
            raise DisaggError(f"{path} line {number}: give either prompt or prompt_tokens")
        arrivals.append(arrival)
    if not arrivals:
        raise DisaggError(f"{path} holds no requests")
    arrivals.sort(key=lambda arrival: arrival.at)
    return [arrival.model_copy(update={"at": arrival.at - arrivals[0].at}) for arrival in arrivals]
