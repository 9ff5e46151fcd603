"""Finding the record for a code, an exception, or text as it comes out of a terminal or a log."""

import re
import string
from typing import SupportsIndex

from thinmm._catalog.record import Explanation, catalog
from thinmm._errors import Error, code_of, error

SEARCHED_CHARACTERS = 1 << 20  # From the end, where a log has its error.
NEAREST_COUNT = 3
GRAM = 4
FEWEST_TELLING_LETTERS = 12

# A colour code, with its escape character real or spelled out as logs and pagers do.
COLOUR = r"(?:\x1b|\^\[|\\x1b|\\u001b|\\033|\\e|#033|ESC)\[[0-9;]*[A-Za-z]"
# A message may break between any two letters, and resume after the next line's log prefix.
LINE_BREAK = r"(?:\n.*?)?"


def explain(what: str | SupportsIndex | BaseException, /) -> Explanation:
    """Returns the catalog's record for an error, offline.

    `what` is a code ("TMM0001", 1 or "NULL_ARGUMENT"), an exception, or a pasted message or
    traceback. Log prefixes, wrapped lines and colour codes do no harm, and of several errors the
    last one counts. With no match it raises a LookupError that names the nearest records.
    """
    text = re.sub(COLOUR, "", _as_text(what)[-SEARCHED_CHARACTERS:]).replace("\\n", "\n").strip()
    record = _by_name(text) or _last_mentioned(text)
    if record is None:
        last_line = text.splitlines()[-1] if text else ""
        nearest = "".join(f"\n  {r.code} {r.name}: {r.message}" for r in _nearest(text))
        raise error("UNKNOWN_ERROR", text=repr(last_line[:200]), nearest=nearest)
    return record


def _as_text(what: object) -> str:
    if isinstance(what, str):
        return what
    if isinstance(what, Error) and hasattr(what, "code"):
        return what.code
    if isinstance(what, BaseException):
        import traceback

        return "".join(traceback.format_exception(what, limit=0))  # With its causes.
    if isinstance(what, SupportsIndex) and not hasattr(what, "__len__"):
        return str(max(-(1 << 63), min(what.__index__(), 1 << 63)))
    raise error("EXPLAIN_ARGUMENT", type=type(what).__name__)


def _by_name(text: str) -> Explanation | None:
    if number := re.fullmatch(r"(?:TMM)?(\d{1,4})", text.upper()):
        return catalog().get(code_of(int(number[1])))
    name = text.upper().replace("-", "_").removeprefix("TMM_E_")
    return next((record for record in catalog().values() if record.name == name), None)


def _last_mentioned(text: str) -> Explanation | None:
    """Goes by the line on which a code or a message ends, and within a line by length."""
    letters = _letters(text)
    grams = _grams(letters)
    found = []
    for record in catalog().values():
        spellings = [record.code, f"TMM_E_{record.name}"]
        for template in (*spellings, record.message, *record.also_matches):
            pieces = _literal_pieces(template)
            if _share(pieces, grams) >= 0.5 and (end := _last_end(pieces, letters)):
                # A message that quotes another error ends with its own code, which decides.
                rank = letters.count("\n", 0, end), template in spellings, sum(map(len, pieces))
                found.append((rank, record))
    return max(found, key=lambda match: match[0])[1] if found else None


def _letters(text: str) -> str:
    """Drops what wrapping, quoting and boxes change: all but letters, digits, `:;` and breaks."""
    lines = (re.sub(r"[^a-z0-9:;]+", "", line) for line in text.lower().splitlines())
    return "\n".join(filter(None, lines))


def _literal_pieces(template: str) -> list[str]:
    literals = (_letters(literal) for literal, *_ in string.Formatter().parse(template))
    return [literal.replace("\n", "") for literal in literals if literal]


def _last_end(pieces: list[str], letters: str) -> int:
    """Returns where the last occurrence of all the pieces, in order, ends; 0 for none."""
    patterns = [re.compile(LINE_BREAK.join(piece)) for piece in pieces]
    if len(pieces) > 1 and sum(map(len, pieces)) < FEWEST_TELLING_LETTERS:
        patterns = [re.compile(".{1,500}?".join(pieces))]  # Such words are all over a long log.
    end = 0
    while patterns:
        position = end
        for pattern in patterns:
            match = pattern.search(letters, position)
            if match is None:
                return end
            position = match.end()
        end = position
    return end


def _grams(letters: str) -> set[str]:
    joined = letters.replace("\n", "")
    return {joined[i : i + GRAM] for i in range(len(joined) - GRAM + 1)}


def _share(pieces: list[str], grams: set[str]) -> float:
    """Returns how much of the pieces occurs among `grams`."""
    own = set().union(*map(_grams, pieces))
    return len(own & grams) / max(len(own), 1)


def _nearest(text: str) -> list[Explanation]:
    records = list(catalog().values())
    if number := re.fullmatch(r"(?:TMM)?(\d{1,20})", text.upper()):
        return sorted(records, key=lambda r: abs(int(r.code[3:]) - int(number[1])))[:NEAREST_COUNT]
    last_lines = _letters(text).splitlines()[-3:]
    grams = _grams("".join(last_lines))

    def likeness(record: Explanation) -> float:
        words = " ".join([record.name, *record.tags, record.message, *record.also_matches])
        own = _grams(_letters(words))
        return _share(last_lines, own) * 2 + _share(_literal_pieces(record.message), grams)

    return sorted(records, key=likeness, reverse=True)[:NEAREST_COUNT]
