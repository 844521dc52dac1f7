"""Reads a trace, which is a JSON Lines file with one request on each line."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, StrictInt, ValidationError

from disagg.bench.serve.results import first_problem
from disagg.errors import DisaggError
from disagg.text_files import read_lines


class Arrival(BaseModel):
    at: float = Field(allow_inf_nan=False)  # when the request is sent, in seconds
    max_tokens: int = Field(ge=1)
    prompt: Annotated[str | list[StrictInt], Field(min_length=1)] | None = None
    prompt_tokens: int | None = Field(None, ge=1)  # the length of a random prompt, in place of `prompt`


def read_trace(path: Path) -> list[Arrival]:
    """Returns a trace's requests in order of time, shifted so that the first arrives at 0."""
    arrivals = []
    for number, line in read_lines(path, errors="strict").items():
        try:
            arrival = Arrival.model_validate_json(line)
        except ValidationError as error:
            problem = first_problem(error).replace("line 1 ", "")
            raise DisaggError(f"{path}, line {number}: {problem}") from None
        if (arrival.prompt is None) == (arrival.prompt_tokens is None):
            raise DisaggError(f"{path}, line {number}: give either prompt or prompt_tokens")
        arrivals.append(arrival)
    if not arrivals:
        raise DisaggError(f"{path} holds no requests")
    arrivals.sort(key=lambda arrival: arrival.at)
    return [arrival.model_copy(update={"at": arrival.at - arrivals[0].at}) for arrival in arrivals]
