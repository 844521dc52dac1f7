"""The parser of every command. It also accepts vLLM's spellings, and groups the flags in --help.

Click cannot parse all that vLLM's flags allow: lists such as `--api-key a b`, dotted keys, and a bare
`--hf-token`. So a command line is first translated into our own flags, which click then parses and checks.
"""

import contextlib
import json
import os
import re
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand

from disagg.errors import DisaggError
from disagg.settings import vllm_options
from disagg.text_files import read_text

_EXPERTS_ON, _EXPERTS_OFF = "--enable-expert-parallel", "--no-enable-expert-parallel"
# These options take all the words up to the next flag.
_LISTS = """
    api_key served_model_name allowed_media_domains lora_modules cuda_graph_sizes cudagraph_capture_sizes
"""


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(param.name == "model" for param in self.params):
            args = _Line(self.params, _with_yaml(args, self.params)).as_ours()
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                groups[getattr(param, "rich_help_panel", None) or f"{param.param_type_name}s".title()].append(
                    record
                )
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


class _Line:
    """A command line, sorted into our flags, the options that need translating, and the positional words."""

    def __init__(self, params: list[Any], args: list[str]) -> None:
        self._own = {
            name: each for each in params for name in (*each.opts, *each.secondary_opts) if name[0] == "-"
        }
        self._flags: list[str] = []
        self._options: dict[str, Any] = {}
        self._words: list[str] = []
        # Indices in `_flags` of each flag whose value ended a list and looks like a MODEL.
        self._spare: list[int] = []
        self._left = left = deque(args)
        while left:
            if (word := left.popleft()) == "--":
                self._words += left
                break
            if word.startswith("-") and word != "-":
                self._take_flag(word)
            else:
                self._words.append(word)

    def _take_flag(self, word: str) -> None:
        spelled, equals, attached = re.sub(r"^-O=?(\d)$", r"--optimization-level=\1", word).partition("=")
        spelled, _, path = spelled.partition(".")
        flag = vllm_options.SHORT_FLAGS.get(spelled, spelled.replace("_", "-"))
        name, own = flag.lstrip("-").replace("-", "_"), self._own.get(flag)
        if not own and (switch := name.removeprefix("no_")) in vllm_options.SWITCHES:
            self._options[switch] = (name == switch) != (attached.lower() in ("false", "0"))
        elif (own.is_flag if own else name not in (*vllm_options.NAMES, "model")) or not (
            equals or self._left
        ):
            self._flags.append(flag + equals + attached if own else word)  # left for typer to parse or refuse
        elif name == "hf_token" and not equals and self._left[0].startswith("-"):
            pass  # a bare --hf-token asks for the token of `hf auth login`, which is the default
        else:
            value = attached if equals else self._left.popleft()
            if path:
                self._set(name, path.split("."), value)
            elif own and name not in vllm_options.NAMES and not name.endswith(("_config", "_overrides")):
                self._flags += flag, value
            else:
                self._options[name] = value
            listing, more = name in _LISTS.split() and not equals and (not own or own.multiple), False
            while listing and self._left and not self._left[0].startswith("-"):
                value, more = self._left.popleft(), bool(own)
                self._flags += [flag, value] if own else []
            if more and (re.fullmatch(r"[\w.-]+/[\w.-]+", value) or os.path.isdir(value)):
                self._spare.append(len(self._flags) - 2)

    def _set(self, name: str, keys: list[str], value: Any) -> None:
        """Sets one nested key of a JSON option, as `--hf-overrides.rope_theta 1e6` does."""
        table = self._options
        for key in (name, *keys[:-1]):
            with contextlib.suppress(TypeError, ValueError):
                table[key] = json.loads(table.setdefault(key, {}))
            if not isinstance(table := table[key], dict):
                raise DisaggError(f"{key} must be a JSON object, since one of its keys is set")
        with contextlib.suppress(ValueError):
            value = json.loads(value)
        table[keys[-1]] = value

    @property
    def has_model(self) -> bool:
        return bool(self._words or self._spare or "model" in self._options)

    def as_ours(self) -> list[str]:
        """Returns the command line with our flags only.

        If the line has no other MODEL, a word that ends a list flag and looks like one is taken as MODEL.
        That holds even if a `--config` file names a model.
        """
        flags, words = self._flags, self._words
        if (model := self._options.pop("model", None)) is not None:
            words = [model, *words] if words[:1] != [model] else words
        elif self._spare and not words:
            words = [flags.pop(self._spare[-1] + 1)]
            del flags[self._spare[-1]]
        experts = [flag for flag in flags if flag in (_EXPERTS_ON, _EXPERTS_OFF)]  # the last of them counts
        vllm_options.refuse_other_meanings(
            self._options | {"enable_expert_parallel": experts[-1:] == [_EXPERTS_ON]}
        )
        translated = [
            f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
            for name, value in vllm_options.translate(self._options).items()
            if value is not None
        ]
        return [*translated, *flags, *["--"] * bool(words), *words]


def _with_yaml(args: list[str], params: list[Any]) -> list[str]:
    """Returns the arguments with vLLM's `--config FILE.yaml` replaced by the flags that the file holds.

    The file has a key for each flag. Flags on the command line win over it.
    """
    for at, word in enumerate(args):
        flag, equals, path = word.partition("=")
        path = path if equals else "".join(args[at + 1 : at + 2])
        if flag == "--config" and path.lower().endswith((".yaml", ".yml")):
            rest = args[:at] + args[at + 2 - bool(equals) :]
            given = {each.partition("=")[0].replace("_", "-") for each in rest}
            given |= {"--model"} if _Line(params, rest).has_model else set()
            flags = {f"--{key}".replace("_", "-"): value for key, value in _read_yaml(Path(path)).items()}
            return [word for flag in flags if flag not in given for word in _words(flag, flags[flag])] + rest
    return args


def _words(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag if value else f"--no-{flag[2:]}"]
    values = [] if value is None else value if isinstance(value, list) else [value]
    return [f"{flag}={json.dumps(each, default=str) if isinstance(each, dict) else each}" for each in values]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise DisaggError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise DisaggError(f"{path} must have a key for each flag")
    return content or {}
