"""The values of `format` that a grammar enforces, as regexes in Rust's syntax. Any other is an annotation.

None of them matches a character that JSON must escape.
"""

_HEX = "[0-9a-fA-F]"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"  # Python has no year 0
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"  # Python and zod take no leap second
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+"  # one word of an email address's local part


def _some_in_order(*units: str) -> str:
    """Returns a regex for one or more of the units, in their order."""
    ways = (unit + "".join(f"({later})?" for later in units[at + 1 :]) for at, unit in enumerate(units))
    return f"({'|'.join(ways)})"


def _duration() -> str:
    """Returns a regex for ISO 8601's durations, which pydantic and zod read.

    Unlike RFC 3339's, they may have fractions of a second.
    """
    time = "T" + _some_in_order("[0-9]+H", "[0-9]+M", r"[0-9]+(\.[0-9]+)?S")
    return f"P([0-9]+W|{_some_in_order('[0-9]+Y', '[0-9]+M', '[0-9]+D', time)})"


def _ipv6() -> str:
    """Returns a regex for eight groups, or fewer around "::". An IPv4 address may be the last two."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"({group}:{group}|{_IPV4})"
    endings = ["", group, *(f"{group}:" * count + last_two for count in range(6))]
    ways = [f"({group}:){{6}}{last_two}"]
    for after, ending in enumerate(endings):
        more = f"(:{group}){{0,{6 - after}}}" * (after < 6)
        ways.append(f"({group}{more})?" * (after < 7) + f"::{ending}")
    return f"({'|'.join(ways)})"


def _uri() -> str:
    def character(more: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    authority = rf"({character(':')}*@)?(\[{_ipv6()}\]|{character('')}*)(:[0-9]*)?"
    segment, rest = character(":@"), character(r":@\/?") + "*"
    path = rf"(\/{segment}*)*"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:(\/\/{authority}{path}|\/?({segment}+{path})?)(\?{rest})?(#{rest})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _duration(),
    "email": rf"{_WORD}(\.{_WORD})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uuid": _uuid(_HEX, _HEX),
    # pydantic's own formats, for types such as UUID4 and IPvAnyAddress
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
}
