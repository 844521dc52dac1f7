"""Turns the fields of an options class into flags, so that each is described once."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import typer

from disagg import cluster_key
from disagg.settings.conversions import PARSED
from disagg.settings.specs import ApiKeys

Given = dict[str, Any]  # only the flags that were on the command line
Command = Callable[..., None]

Model = Annotated[str, typer.Argument(help="A Hugging Face name or a folder.", show_default=False)]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of MODEL.", show_default="main")]
KeyFile = Annotated[
    Path | None,
    typer.Option(
        help=f"A file with the key that the cluster's processes share; or set {cluster_key.VARIABLE}.",
        show_default="this user's own key",
    ),
]
Advertise = Annotated[
    str | None,
    typer.Option(help="The address at which peers reach this host, if it differs from the bound address."),
]
PREFILL_TP = typer.Option(help="The tensor-parallel size of each prefill worker.", show_default="1")
DECODE_TP = typer.Option(help="The tensor-parallel size of each decode worker.", show_default="1")
TP = typer.Option(
    "--tensor-parallel-size", "-tp", help="The tensor-parallel size of every worker.", show_default="1"
)
ServerKeys = Annotated[
    list[str] | None,
    typer.Option(help="API keys, one of which each client must send; or set DISAGG_API_KEY."),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        envvar="DISAGG_ADMIN_KEY",
        help="The admin key. If it is set, only this key may drain workers or change their roles. "
        "It also turns on the routes that load adapters, and the routes for trainers need it. "
        "DISAGG_ADMIN_KEY sets it too.",
    ),
]

_WIDEST_CHOICES = 48  # a longer list of choices goes into the help text, since the line of a flag cannot wrap

# Field: the title of the section of --help that starts at this field and runs to the next of these fields.
_TITLES = {
    "host": "Server",
    "max_requests": "Bounds on requests",
    "chat_template": "Answers",
    "limit_mm_per_prompt": "Images",
    "allowed_origins": "Browsers and TLS",
    "otlp_traces_endpoint": "Server",
    "lora_modules": "Adapters and training",
    "control": "Server",
    "transport": "Engine",
    "max_model_len": "Engine: memory and steps",
}


def api_keys(clients: list[str] | None, admin: str | None) -> ApiKeys:
    variable = os.environ.get("DISAGG_API_KEY") or os.environ.get("VLLM_API_KEY", "")
    return ApiKeys.of(clients or [variable], admin)


def given(**values: Any) -> Given:
    return {name: value for name, value in values.items() if value is not None}


def with_flags(**groups: type[Any]) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command a flag for each field of these options classes.

    Each keyword names a parameter of the command, which receives that class's flags as a `Given`.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            for group, kind in groups.items():
                values = {field.name: arguments.pop(field.name) for field in fields(kind)}
                arguments[group] = given(**{name: value for name, value in values.items() if value != []})
            command(**arguments)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        for group, kind in groups.items():
            hints, title = get_type_hints(kind), group.title()
            for field in fields(kind):
                title = _TITLES.get(field.name, title)
                hint = str if field.name in PARSED else hints[field.name]
                help_text = get_args(field.type)[-1]
                shown = field.default is not None and str(field.default)
                metavar, choices = None, get_args(hint) if get_origin(hint) is Literal else ()
                if len("|".join(map(str, choices))) > _WIDEST_CHOICES:
                    metavar, help_text = "<name>", f"{help_text} One of {', '.join(choices)}."
                option = typer.Option(
                    help=help_text, metavar=metavar, show_default=shown, rich_help_panel=title
                )
                annotation = Annotated[hint | None, option]  # type: ignore[valid-type]
                only = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(field.name, only, default=None, annotation=annotation))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
