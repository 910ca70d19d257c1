"""Single values as people write them: `250MB`, `50ms`, `5%`, `1/255`, names and cron lines.

A message completes a sentence that starts with the offending value. It never quotes the value, which may be secret.
"""

import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, WithJsonSchema

LONGEST_NAME = 100
UNNAMED = "?"  # a dynamic dimension, until its input gives it a name
CODE_REFERENCE = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>[^\W\d][\w.]*)")

_QUANTITY = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,3})?)\s*(\D*)")
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_SECONDS = {
    unit: Decimal(seconds)
    for seconds, units in {
        "1e-6": "us µs μs",
        "1e-3": "ms",
        "1": " s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hour hours",
    }.items()
    for unit in units.split(" ")
}
_CRON_WORDS = ("@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually")


def nearest(word: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    matches = get_close_matches(word.lower()[:LONGEST_NAME], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(choice: str | None) -> str:
    return f" Did you mean '{choice}'?" if choice else ""


def _with_unit(units: Mapping[str, Decimal | int], kind: Callable[[Decimal], float], expected: str) -> Any:
    def read(value: object) -> float:
        match = _QUANTITY.fullmatch(str(value).strip().lower().replace("_", ""))
        if not match or match[2] not in units:
            raise ValueError(f"is not {expected}")
        return kind(Decimal(match[1]) * units[match[2]])

    return BeforeValidator(read)


def _quotient(value: object) -> object:
    match = re.fullmatch(r"(\d+\.?\d*) ?/ ?([1-9]\d*\.?\d*)", str(value))
    return float(match[1]) / float(match[2]) if match else value


def _dimension(value: object) -> int | str:
    word = str(value).strip()
    if word.lower() in ("none", "null", "-1", UNNAMED):
        return UNNAMED
    if re.fullmatch(r"0*[1-9][0-9]{0,11}", word):
        return int(word)
    if word.isidentifier():
        return word
    raise ValueError("is not a dimension. Write a size of 1 or more, or a word for a dynamic one: [batch, 28, 28, 1]")


def _folder_name(name: str) -> str:
    if re.search(r"[/\\]", name) or name in (".", ".."):
        raise ValueError("would leave its folder. Use a plain name, such as 'digits-v2'")
    if odd := re.search(r'[*?\[\]#%:"<>|]', name):
        raise ValueError(f"has '{odd[0]}', which means something else in a URL or a file name. Leave it out")
    if not name.isprintable() or name != name.strip() or not 0 < len(name.encode()) <= LONGEST_NAME:
        raise ValueError(f"cannot name a folder. Use 1 to {LONGEST_NAME} bytes of visible text")
    return name


def _location(text: str) -> str:
    if not text or not text.replace("\xa0", " ").isprintable():
        raise ValueError("is not a path or a URL")
    if scheme := re.match(r"(\w{2,}):/(?!/)", text):
        raise ValueError(f"is not a URL. Start it with '{scheme[1]}://'")
    return text


def _code_reference(text: str) -> str:
    if not CODE_REFERENCE.fullmatch(text):
        raise ValueError("does not name a function or class. Write FILE.py:NAME or package.module:NAME")
    return text


def _cron(line: str) -> str:
    from cronsim import CronSim, CronSimError

    fields = line.lower().split()
    if len(fields) == 1 and fields[0] in _CRON_WORDS:
        return fields[0]
    try:
        # Prefect takes an optional sixth field as the seconds, which cronsim wants first.
        CronSim(" ".join(fields[5:] + fields[:5]).replace("?", "*"), datetime.now())
    except CronSimError as error:
        raise ValueError(
            f"is not a cron line ({str(error).lower()}). Write minute, hour, day, month and weekday: '0 3 * * *'"
        ) from None
    return " ".join(line.split())


def _time_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        zones = available_timezones()
    spelling = name.replace(" ", "_").lower()
    zone = nearest(spelling, zones)
    if zone and zone.lower() == spelling:
        return zone
    in_city = min((zone for zone in zones if zone.lower().endswith(f"/{spelling}")), default=None)
    raise ValueError(f"is not an IANA time zone, such as Europe/Paris.{did_you_mean(in_city or zone)}")


def _number_or_text(title: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["number", "string"], "title": title})


_FINITE = Field(allow_inf_nan=False)

Size = Annotated[ByteSize, _with_unit(_BYTES, int, "a size, such as 250MB or 1.5GiB"), _number_or_text("size")]
Seconds = Annotated[
    float, _FINITE, _with_unit(_SECONDS, float, "a time, such as 30, 50ms or 10min"), _number_or_text("time")
]
Ratio = Annotated[
    float,
    _FINITE,
    _with_unit({"": 1, "%": Decimal("0.01")}, float, "a number, such as 0.05, 1e-3 or 5%"),
    _number_or_text("number"),
]
Factor = Annotated[float, _FINITE, BeforeValidator(_quotient), _number_or_text("number")]
Dimension = Annotated[
    int | str, BeforeValidator(_dimension), WithJsonSchema({"type": ["integer", "string", "null"], "title": "axis"})
]
FolderName = Annotated[str, AfterValidator(_folder_name), _number_or_text("name")]
Location = Annotated[str, AfterValidator(_location), WithJsonSchema({"type": "string", "title": "path"})]
CodeReference = Annotated[str, AfterValidator(_code_reference)]
Cron = Annotated[str, AfterValidator(_cron)]
TimeZone = Annotated[str, AfterValidator(_time_zone)]
