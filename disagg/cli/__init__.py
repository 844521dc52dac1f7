"""The `disagg` command. A command's module is imported only when it is named, so none waits for torch."""

import importlib
import io
import sys
from typing import Annotated, Any

import typer

from disagg.cli.parsing import Command
from disagg.errors import DisaggError
from disagg.extras import install_command

__all__ = ["main"]

# Name: (module:function, summary).
_COMMANDS = {
    "generate": ("disagg.cli.generate:command", "Answer prompts through a prefill and a decode worker."),
    "serve": ("disagg.cli.serve:command", "Start the router and its workers, and serve the OpenAI API."),
    "run-batch": ("disagg.cli.run_batch:command", "Answer a batch file in OpenAI's format."),
    "router": ("disagg.cli.router:command", "Start a router and its API, without workers."),
    "frontend": ("disagg.cli.frontend:command", "Serve the API for a router that runs elsewhere."),
    "prefill": ("disagg.cli.worker:prefill", "Start a prefill worker and join a router."),
    "decode": ("disagg.cli.worker:decode", "Start a decode worker and join a router."),
    "store": ("disagg.cli.store:command", "Start a cache store and join a router."),
    "status": ("disagg.cli.status:command", "Show a running server's workers and counters."),
    "drain": ("disagg.cli.manage:drain", "Move a worker's requests elsewhere, then stop it."),
    "role": ("disagg.cli.manage:role", "Change a worker's role."),
    "plan": ("disagg.cli.plan:command", "Work out how many prefill and decode workers a load needs."),
    "tune": ("disagg.cli.tune:command", "Find and save the fastest matmul tiles for a model on this GPU."),
    "doctor": ("disagg.cli.doctor:command", "Report the kernels, devices and transports that work here."),
}
_BENCHMARKS = {
    "step": ("disagg.bench.step:command", "Time forward passes, and compare them with the hardware's limit."),
    "accuracy": ("disagg.bench.accuracy:command", "Measure how far quantizing moves the predictions."),
    "preset": ("disagg.bench.presets:command", "Write a benchmark model's config, for random weights."),
    "cache": ("disagg.bench.cache:command", "Time the cache manager's operations."),
    "transfer": ("disagg.bench.transfer:command", "Time each transport, and the bare library under it."),
    "serve": ("disagg.bench.serve:command", "Measure and compare OpenAI servers."),
    "router": ("disagg.bench.router:command", "Time the router alone, on fake workers."),
    "images": ("disagg.bench.images:command", "Time a picture's first token, and a stream beside pictures."),
    "updates": ("disagg.bench.updates:command", "Time new weights against a restart, and measure sleep."),
    "adapters": ("disagg.bench.adapters:command", "Compare tokens/s with LoRA adapters and without."),
    "chaos": ("disagg.bench.chaos:command", "Kill, freeze and drain a server's processes under load."),
    "isolation": (
        "disagg.bench.isolation:command",
        "Measure how heavy requests delay another client's stream.",
    ),
}
_BENCH_EXTRA = ("aiohttp", "matplotlib", "transformers")


def _group(commands: dict[str, tuple[str, str]], named: list[str], summary: str) -> typer.Typer:
    """Returns a group of commands. Only those in `named` are imported; the others are stubs for the help."""
    group = typer.Typer(help=summary, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    for name, (target, short_help) in commands.items():
        module, function = target.split(":")
        callback = getattr(importlib.import_module(module), function) if name in named else lambda: None
        group.command(name, cls=Command, short_help=short_help)(callback)
    return group


def _print_version(asked: bool) -> None:
    if not asked:
        return
    from importlib import metadata  # imported here, so that the other commands do not wait for it

    try:
        print(f"disagg {metadata.version('disagg')}")
    except metadata.PackageNotFoundError:
        raise DisaggError("this copy is not installed, so only its pyproject.toml has a version") from None
    raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def build(arguments: list[str]) -> Any:
    """Returns the parser. Only the command that `arguments` name is imported; the others are stubs."""
    first, second = arguments[:1], arguments[1:2]
    app = _group(_COMMANDS, first, "An LLM server that splits prefill from decode.")
    app.callback()(_options)
    app.add_typer(_group(_BENCHMARKS, second if first == ["bench"] else [], "Measure speed."), name="bench")
    return typer.main.get_command(app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build(sys.argv[1:])(prog_name="disagg")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _BENCH_EXTRA:
            raise
        sys.exit(f"error: this command needs {package}: {install_command('bench')}")
    except DisaggError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
