"""`Processor`: what each family of vision models must say about a picture, and the settings that it reads."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from disagg.checkpoint.vision import Vision
from disagg.errors import DisaggError

Json = dict[str, Any]
Size = tuple[int, int]  # height, width
Encode = Callable[[str], list[int]]

_MAX_NUMBER = 1 << 40  # the largest value of any setting, so that arithmetic on it stays within floats
LANCZOS, BICUBIC = 1, 3  # Pillow's numbers for its filters, which preprocessor_config.json uses too


class Plan(NamedTuple):
    """How a picture of some size becomes tiles. It follows from the file's header alone."""

    sizes: tuple[Size, ...]  # the picture is resized to each of these in turn
    resample: int
    grid: Size  # the rows and columns of each tile's tokens
    # If not zero, the resized picture is cut into squares with this side. The whole picture, shrunk to one
    # such square, follows them as the last tile.
    side: int = 0

    @property
    def cuts(self) -> Size:
        """The rows and columns of the squares that are cut from the picture."""
        height, width = self.sizes[-1]
        return (height // self.side, width // self.side) if self.side else (0, 0)

    @property
    def num_tiles(self) -> int:
        return self.cuts[0] * self.cuts[1] + 1

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all the tiles, without the tokens that the family puts around them."""
        return self.num_tiles * self.grid[0] * self.grid[1]

    @property
    def nbytes(self) -> int:
        """The size of all the tiles' pixels."""
        height, width = self.sizes[-1]
        return 3 * (height * width + self.side**2)


class Settings:
    """A table of options, read with their types checked. `where` names the table's files in errors."""

    def __init__(self, table: Json, where: str) -> None:
        self._table, self._where = table, where
        self.read: set[str] = set()  # the names that were asked for

    def number(self, name: str, default: int, lowest: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < lowest:
            raise self._wrong(name, f"an integer of at least {lowest}")
        if value > _MAX_NUMBER:
            raise self._wrong(name, f"at most {_MAX_NUMBER:,}")
        return value

    def token(self, name: str, default: int) -> int:
        return self.number(name, default, lowest=0)

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self._get(name, default), bool):
            raise self._wrong(name, "true or false")
        return value

    def table(self, name: str) -> "Settings":
        if not isinstance(value := self._get(name, {}), dict):
            raise self._wrong(name, "an object")
        return Settings(value, f"{self._where}: {name}")

    def resample(self, default: int) -> int:
        if (value := self.number("resample", default, lowest=0)) > 5:
            raise self._wrong("resample", "one of Pillow's filters, from 0 to 5")
        return value

    def _get(self, name: str, default: object) -> Any:
        self.read.add(name)
        return default if (value := self._table.get(name)) is None else value

    def _wrong(self, name: str, wanted: str) -> DisaggError:
        given = json.dumps(self._table[name], default=repr)
        return DisaggError(f"{self._where}: {name} must be {wanted}, not {given:.100}")


class Processor(ABC):
    """One family's rules for sizing a picture, and for the tokens around its tiles.

    Its attributes are plain values, whose `repr` is part of the key under which a decoded picture is kept.
    """

    placeholder: int  # the token that a chat template writes for a picture
    markup: tuple[int, ...]  # all that the template writes for a picture, with the placeholder
    max_tokens: int  # the most tokens that one tile can have
    salt = b""  # the model's options for images, as the salt of `Image.tokens`

    @abstractmethod
    def __init__(self, vision: Vision, config: Settings, settings: Settings) -> None:
        """Reads the tower's sizes, the tokens in config.json, and the `settings` of the image processor."""

    @abstractmethod
    def plan(self, height: int, width: int) -> Plan:
        """Returns how to make the tiles of an upright picture of this size."""

    @abstractmethod
    def borders(self, plan: Plan, encode: Encode) -> list[list[int]]:
        """Returns the tokens before each of a picture's tiles, and then those after its last."""
