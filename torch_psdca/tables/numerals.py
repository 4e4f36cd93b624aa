"""Numbers as people write them, such as "1.234,5", "−3", "$12.50", "(40)", "7%" or "12 kg"."""

import re
import unicodedata
from typing import NamedTuple

POINT = "decimal point"
COMMA = "decimal comma"
WORDS = {"true": 1, "false": 0, "inf": float("inf"), "infinity": float("inf")}
LONGEST = 300  # Characters. A longer numeral would overflow a float.

_NUMERAL = re.compile(
    r"(?P<before>[-+]?)(?P<currency>[^\w\s.,+-]?) ?(?P<after>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<exponent>[eE][-+]?\d+)?"
    r" ?(?P<unit>[^\d\s.,+-][^\d\s]*)?",
    re.ASCII,
)


def _digits(mark: str, separator: str) -> re.Pattern[str]:
    """Thousands come in threes, and in India the higher ones in twos."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{separator}' ]\d{{2}})*(?:[{separator}' ]\d{{3}})+"
    return re.compile(rf"(?P<whole>{grouped}|\d*)(?P<fraction>[{mark}]\d*)?")


_STYLES = {POINT: _digits(".", ","), COMMA: _digits(",", ".")}


class Numeral(NamedTuple):
    """A whole `value` keeps all its digits. A percentage is a share, and has no `unit`."""

    value: int | float
    unit: str = ""


def readings(text: str) -> dict[str, Numeral]:
    """What the text means, in each style in which it is a number."""
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-").replace("’", "'")
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = "-" + text[1:-1]
    word = text.lstrip("+-").casefold()
    if word in WORDS:
        return dict.fromkeys(_STYLES, Numeral(-WORDS[word] if text[0] == "-" else WORDS[word]))
    parts = _NUMERAL.fullmatch(text) if len(text) <= LONGEST else None
    if parts is None or not _is_currency(parts["currency"]):
        return {}
    unit = parts["currency"] + (parts["unit"] or "")
    sign = "-" if "-" in (parts["before"], parts["after"]) else ""
    found = {}
    for style, pattern in _STYLES.items():
        digits = pattern.fullmatch(parts["digits"])
        if digits:
            whole = sign + re.sub(r"\D", "", digits["whole"])
            rest = (digits["fraction"] or "").replace(",", ".") + (parts["exponent"] or "")
            value = float(whole + rest) if rest else int(whole)
            found[style] = Numeral(value / 100) if unit == "%" else Numeral(value, unit)
    return found


def _is_currency(symbol: str) -> bool:
    return not symbol or unicodedata.category(symbol) == "Sc"
