"""Labels and ids as people spell them: which spellings are one name, and which name nothing."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Literal

from treadle._formats.file_names import normalized_name
from treadle._formats.numbers import is_ambiguous
from treadle.errors import DataError

Spelling = Literal["auto", "merge", "exact"]
"""The values of the setting `spelling`."""

_MISSING = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N"}
_MISSING |= {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
_UNKNOWN = re.compile(
    r"(unknown|unidentified|unidentifiable)( [^\W\d]+)*|unk|unid|unlabell?ed|unassigned|unnamed|unsure|uncertain"
    r"|none|missing|n a|no ?id|not (known|identified|available)|new (individual|whale)"
)
_NUMBER = re.compile(r"[+-]?[0-9]{1,100}([.,][0-9]{1,100})?(e[+-][0-9]{2})?")  # 1E3 is a well on a plate
_WHOLE = re.compile(r"([+-]?[0-9]+)[.,]0+")
_ROUNDED = re.compile(r"[0-9][.,]?([0-9]{0,16})e\+(1[1-9]|[2-9][0-9])", re.IGNORECASE)
_INNER_UNDERSCORES = re.compile(r"(?<=[^\W_])_+(?=[^\W_])")
_JOINER = re.compile(r"(?<=[^\x00-\x7f])([\u200c\u200d])(?=[^\x00-\x7f])")  # part of Persian words and of emoji
_CASE_MATTERS = re.compile(r".|((.)\2)+")  # a letter, or a genotype such as Aa

# What keyboards and word processors put in the place of ASCII: full-width forms, dashes and curly quotes.
_TYPOGRAPHY = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TYPOGRAPHY |= str.maketrans("\u2010\u2011\u2012\u2013\u2014\u2212\u2018\u2019\u201c\u201d", "------''\"\"")


def tidy(text: str) -> str:
    """Return the text in one Unicode form, with single plain spaces between its words and no invisible characters.

    Args:
        text: A label or a heading.
    """
    if not text.isascii():
        parts = _JOINER.split(text)
        parts[::2] = map(_visible, parts[::2])  # the joiners between these parts stay
        text = normalized_name("".join(parts))
    return " ".join(text.split())


def label_key(text: str) -> str:
    """Return the key that all spellings of one label or id share.

    Numbers are compared digit by digit, so long ids stay apart.
    `a` and `A` share a key, and so do `1.1` and `1.10`. `unify_spellings` asks the user before it merges those.

    Args:
        text: A label or an id.
    """
    key = _folded(text)
    if not _NUMBER.fullmatch(key) or ("," in key and is_ambiguous(key)):
        return key
    digits = format(Decimal(key.replace(",", ".")), "f")
    if "." in digits:
        digits = digits.rstrip("0").removesuffix(".")
    return "0" if digits == "-0" else digits


def is_missing(text: str) -> bool:
    """Return whether a cell is empty, or holds what R, pandas, SQL or a spreadsheet writes for no value.

    Args:
        text: The cell's text.
    """
    return tidy(text) in _MISSING


def is_unknown_identity(text: str) -> bool:
    """Return whether an id names nobody: `unknown`, `Unidentified male`, `?`. `unknown 3` names somebody.

    Args:
        text: The id.
    """
    if is_missing(text):
        return True
    words = " ".join(re.findall(r"[^\W_]+", _folded(text)))
    return bool(_UNKNOWN.fullmatch(words) or re.fullmatch(r"[?_./ -]+", _folded(text)))


def unify_spellings(
    texts: Iterable[str],
    known: Iterable[str] = (),
    *,
    spelling: Spelling = "auto",
    what: str = "labels",
    source: Path | None = None,
    say: Callable[[str], None] | None = None,
) -> dict[str, str]:
    """Map each of the texts to the one name under which it is shown and stored.

    Args:
        texts: Labels or ids, with their repeats. The commonest spelling becomes the name, whatever their order.
        known: A run's stored names, whose spelling is kept.
        spelling: The setting of that name. With `auto`, spellings that may be one name or two raise a `DataError`.
        what: What messages call the texts.
        source: The data that they come from, to name in an error.
        say: Is given a line for the user if any spellings were merged.
    """
    counts = Counter(texts)
    if spelling == "exact":
        return {text: text for text in counts}
    stored = {label_key(name): name for name in known}
    by_key = defaultdict(list)
    for text in counts:
        by_key[label_key(text)].append(text)
    has_fractions = any("." in key and _NUMBER.fullmatch(key) for key in by_key)
    names: dict[str, str] = {}
    for key, variants in by_key.items():
        if spelling == "auto":
            _refuse_doubtful(variants, f"{what} of {source}" if source else what)
        tidied = Counter[str]()
        for text in variants:
            tidied[tidy(text) if has_fractions else _without_zero_fraction(tidy(text))] += counts[text]
        commonest = max(tidied, key=lambda name: (tidied[name], -len(name), not name.isupper(), name))
        names |= dict.fromkeys(variants, stored.get(key, commonest))
    if say:
        _tell_of_merges(names, what, say)
    return names


def _tell_of_merges(names: Mapping[str, str], what: str, say: Callable[[str], None]) -> None:
    variants = defaultdict(list)
    for text, name in sorted(names.items()):
        variants[name].append(repr(text))
    merges = [" = ".join(texts[:4]) for texts in variants.values() if len(texts) > 1]
    if not merges:
        return
    shown = ", ".join(merges[:5]) + (", ..." if merges[5:] else "")
    say(f"Some {what} are spelt in several ways, and are read as one: {shown}.")


def _visible(text: str) -> str:
    return text if text.isascii() else "".join(letter for letter in text if unicodedata.category(letter) != "Cf")


def _folded(text: str) -> str:
    """Return the text in lower case, with plain spaces, dashes and quotes."""
    text = _INNER_UNDERSCORES.sub(" ", tidy(_visible(text)))
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.translate(_TYPOGRAPHY).casefold())


def _without_zero_fraction(name: str) -> str:
    """Return `7` for `7.0`: pandas writes whole numbers so in a column with a gap, and NumPy with exponents."""
    if whole := _WHOLE.fullmatch(name):
        return name if is_ambiguous(name) else whole[1]
    return label_key(name) if "e+" in name.lower() and _NUMBER.fullmatch(name.lower()) else name


def _refuse_doubtful(variants: Collection[str], what: str) -> None:
    """Raise if spellings with one key may be two names, or if a long number has been rounded."""
    names = sorted({tidy(text) for text in variants})
    for name in names:
        if (rounded := _ROUNDED.fullmatch(name)) and len(rounded[1]) < int(rounded[2]):
            raise DataError(
                f"Among the {what} is {name}: a long number that has lost its last digits, so that several may have "
                "become one. Save the column as text, or pass spelling=exact to take it as it is."
            )
    for other in names[1:]:
        if _may_differ(names[0], other):
            raise DataError(
                f"The {what} {names[0]!r} and {other!r} may be one or two. Spell them one way, or pass "
                "spelling=merge to make them one, or spelling=exact to keep them apart."
            )


def _may_differ(first: str, second: str) -> bool:
    """Return whether two spellings with one key are also commonly used for two things."""
    folded = _folded(first)
    if not _NUMBER.fullmatch(folded):
        return folded.isalpha() and bool(_CASE_MATTERS.fullmatch(folded))
    pair = [folded, _folded(second)]
    if any("e" in number for number in pair):
        return False
    decimals = {len(number.replace(",", ".").partition(".")[2]) for number in pair}
    return len(decimals) > 1 and ("." in label_key(first) or any(map(is_ambiguous, pair)))
