"""Dates and times, as objects or as text, and their seconds since 1970 on a wall clock."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from torch_psdca.tables.frames import Array

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
EPOCH = datetime(1970, 1, 1)
OFFSETS_LAST = 900  # Seconds. Zones change their offsets on the quarter hour.
# Python's dates end just beyond these seconds, and a zone would push one over the edge.
EARLIEST = -6e10
LATEST = 2.5e11
FIRST_SHORT_YEAR = 1969  # A year of two digits lies in the century from here, as for `strptime`.

_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DATES = (
    rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?|{_MONTH})[-/.](?P<day>\d\d?)",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
    # With dots and a short year, it may as well be a version.
    rf"(?P<either>\d\d?)(?:[-/]|\.(?=\d+\.\d{{4}}))(?P<other>\d\d?)[-/.]{_YEAR}",
    rf"(?P<day>\d\d?)\.?[- /](?P<month>{_MONTH}),?[- /]{_YEAR}",
    rf"(?P<month>{_MONTH}) (?P<day>\d\d?),? {_YEAR}",
)
_TIME = r"(?:(?:t|,? )(?P<time>\d\d?:[\d:.]+) ?(?P<half>[ap]m)? ?(?P<zone>z|utc|[-+][\d:]+)?)?"
_PATTERNS = [re.compile(pattern + _TIME, re.ASCII) for pattern in _DATES]


def readings(text: str) -> dict[str, datetime]:
    """What the text means, in each style in which it is a date."""
    text = " ".join(text.lower().split())
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _PATTERNS)), None)
    if match is None:
        return {}
    parts = match.groupdict()
    if "either" in parts:
        pair = parts["either"], parts["other"]
        months_and_days = {DAY_FIRST: pair[::-1], MONTH_FIRST: pair}
    else:
        pair = parts["month"], parts.get("day", "1")
        months_and_days = {DAY_FIRST: pair, MONTH_FIRST: pair}
    found = {}
    for style, (month, day) in months_and_days.items():
        with suppress(ValueError):
            found[style] = _assembled(parts, month, day)
    return found


def as_datetime(cell: Any) -> datetime | None:
    """Of a date or a time from any library, and None for anything else."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    elif hasattr(cell, "to_timestamp"):  # A period of pandas.
        cell = cell.to_timestamp()
    if isinstance(cell, datetime):
        return cell
    return datetime(cell.year, cell.month, cell.day) if isinstance(cell, date) else None


def zone_name(zones: Iterable[tzinfo | None]) -> str | None:
    """That of the zone that all share, if any. Offsets that vary name no zone."""
    names = set(map(_name, zones))
    return names.pop() if len(names) == 1 else None


def seconds_of(time: datetime, zone: str | None) -> float:
    """On the clocks of this `zone`. With none, or for a plain local time, on the time's own."""
    own = (time.replace(tzinfo=None) - EPOCH).total_seconds()
    offset = time.utcoffset()
    if zone is None or offset is None:
        return own
    in_utc = own - offset.total_seconds()
    return in_utc + _offset(_zone(zone), in_utc)


def seconds_of_array(times: Array, own_zone: tzinfo | None, zone: str | None) -> Array:
    """The same. Times that have their `own_zone` are given in UTC."""
    seconds: Array = (times - np.datetime64(EPOCH, "s")) / np.timedelta64(1, "s")
    if own_zone is None:
        return seconds
    clocks = own_zone if zone is None else _zone(zone)
    spans, places = np.unique(np.nan_to_num(seconds) // OFFSETS_LAST, return_inverse=True)
    offsets = np.array([_offset(clocks, OFFSETS_LAST * span) for span in spans.tolist()])
    local: Array = seconds + offsets[places]
    return local


def _assembled(parts: dict[str, Any], month: str, day: str) -> datetime:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year = FIRST_SHORT_YEAR + (year - FIRST_SHORT_YEAR) % 100
    month_number = int(month) if month.isdigit() else 1 + MONTHS.index(month[:3])
    hours, _, rest = (parts["time"] or "0:00").partition(":")
    hour = int(hours)
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    zone = "Z" if parts["zone"] in ("z", "utc") else parts["zone"] or ""
    return datetime.fromisoformat(f"{date(year, month_number, int(day))}T{hour:02}:{rest}{zone}")


def _name(zone: tzinfo | None) -> str | None:
    """Its key in the zone database, or its fixed offset in seconds."""
    key: str | None = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if key or zone is None:
        return key
    offset = zone.utcoffset(None)
    return None if offset is None else f"{offset.total_seconds():+.0f}"


def _zone(name: str) -> tzinfo:
    return timezone(timedelta(seconds=int(name))) if name[0] in "+-" else ZoneInfo(name)


def _offset(zone: tzinfo, seconds: float) -> float:
    time = EPOCH.replace(tzinfo=UTC) + timedelta(seconds=min(max(seconds, EARLIEST), LATEST))
    return (time.astimezone(zone).utcoffset() or timedelta()).total_seconds()
