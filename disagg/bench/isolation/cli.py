"""The options of `disagg bench isolation`, its table, and the targets that the server must meet."""

import contextlib
import dataclasses
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from disagg.bench.isolation.bystander import Observed
from disagg.bench.isolation.loads import CROWD, DRAINED, FIXED, SCALED, send_named
from disagg.bench.isolation.rig import Rig
from disagg.bench.isolation.search import send_case
from disagg.bench.isolation.sender import UNANSWERED
from disagg.bench.presets import SMOLLM, copy_tokenizer, write_preset
from disagg.errors import DisaggError

_HEALTH_SECONDS, _GAP_SECONDS, _SMALL_SECONDS, _GROWTH_BYTES = 0.25, 0.5, 2.0, 500e6
_FACTOR, _REFUSAL_SECONDS = 10, 1.0
_CASES = 30
_ROW = "{:<40}{:<24}{:>8}{:>9}{:>7}{:>7}{:>8}{:>6}"


def command(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Send only the loads whose names contain this text. `search` selects the random search, "
            "and no named load. Repeatable."
        ),
    ] = None,
    cases: Annotated[
        int | None,
        typer.Option(
            min=0,
            help=f"The number of random requests that the search tries. Default: {_CASES}, or 0 if --only "
            "leaves the search out.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="The seed of the search's first case. Each further case adds 1.")
    ] = 0,
) -> None:
    """Send heavy requests to a server of a tiny hybrid model, and search for heavier ones.

    Fails if they delay other clients, or grow a process's memory, beyond the targets.
    """
    known, texts = [*SCALED, *FIXED, "search"], only or [""]
    if unknown := [text for text in texts if not any(text in name for name in known)]:
        raise DisaggError(f"no load is named {unknown[0]!r}; the loads are: {'; '.join(known)}")
    names = [name for name in known if any(text in name for text in texts)]
    if cases is None:
        cases = _CASES if "search" in names else 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy_tokenizer(SMOLLM, write_preset("tiny", Path(scratch)))
        with contextlib.closing(Rig(folder)) as rig:
            print(_ROW.format("load", "outcome", "took, s", "/health", "gap", "small", "schema", "MB"))
            found = uvloop.run(_send_loads(rig, [name for name in names if name != "search"]))
            found += uvloop.run(_search(rig, range(seed, seed + cases)))
    if found:
        raise DisaggError("; ".join(found))


async def _send_loads(rig: Rig, names: list[str]) -> list[str]:
    """Sends each named load, prints its row, and returns the targets that were missed."""
    found = []
    for name in names:
        plain = await rig.observe(partial(send_named, name=name, factor=1), drain=name == DRAINED)
        _show(name, plain)
        if name == CROWD:
            plain = dataclasses.replace(plain, small_request=0, small_schema=0)
        large = None
        if name in SCALED:
            large = await rig.observe(partial(send_named, name=name, factor=_FACTOR))
            _show(f"  {_FACTOR} times that", large)
        found += [f"{name}: {problem}" for problem in problems(plain, large)]
    return found


async def _search(rig: Rig, seeds: range) -> list[str]:
    """Sends the search's case for each seed, prints its row, and returns the targets that were missed."""
    results = {}
    for seed in seeds:
        results[seed] = seen = await rig.observe(partial(send_case, seed=seed))
        _show(f"seed {seed}", seen)
        print(f"  {seen.label}", flush=True)
    if results:
        seed = max(results, key=lambda each: _severity(results[each]))
        share = f"{_severity(results[seed]):.0%} of a target"
        print(f"The worst case, at {share}, is --only search --cases 1 --seed {seed}: {results[seed].label}")
    return [f"seed {seed}: {problem}" for seed, seen in results.items() for problem in problems(seen)]


def _show(name: str, seen: Observed) -> None:
    outcomes = ", ".join(f"{count:,} x {kind}" for kind, count in sorted(seen.outcomes.items()))
    times = seen.seconds, seen.health, seen.gap, seen.small_request, seen.small_schema
    row = _ROW.format(name, outcomes, *(f"{each:.2f}" for each in times), f"{seen.growth / 1e6:.0f}")
    print(row, flush=True)


def _shares(seen: Observed) -> dict[str, float]:
    """Returns each measurement's ratio to its target, keyed by a description of the measurement."""
    return {
        f"/health took {seen.health:.2f} s": seen.health / _HEALTH_SECONDS,
        f"a stream stalled for {seen.gap:.2f} s": seen.gap / _GAP_SECONDS,
        f"a small request took {seen.small_request:.2f} s": seen.small_request / _SMALL_SECONDS,
        f"a small schema took {seen.small_schema:.2f} s": seen.small_schema / _SMALL_SECONDS,
        f"a process grew by {seen.growth / 1e6:.0f} MB": seen.growth / _GROWTH_BYTES,
    }


def _severity(seen: Observed) -> float:
    return max(_shares(seen).values())


def problems(plain: Observed, large: Observed | None = None) -> list[str]:
    """Returns a description of each target that a load missed.

    `large` is the same load at `_FACTOR` times the size. It is not held to the bystander's targets: it need
    only be refused quickly, or take at most `_FACTOR` times as long.
    """
    large = large or Observed()
    found = [text for text, share in _shares(plain).items() if share > 1]
    if UNANSWERED & {*plain.outcomes, *large.outcomes}:
        found.append("a client got no answer")
    if large.seconds > max(_REFUSAL_SECONDS, _FACTOR * plain.seconds):
        found.append(f"{_FACTOR} times its size took {large.seconds:.1f} s")
    # The larger load's clients may fill the server, which then rightly gives the bystander a 429 too.
    errors = plain.errors + [error for error in large.errors if not error.startswith("429")]
    return found + errors[:1]
