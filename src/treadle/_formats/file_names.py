"""One spelling for a file's name, whichever system wrote it."""

import os
import unicodedata
from contextlib import suppress


def normalized_name(name: str) -> str:
    """Return a name in Unicode's NFC. macOS spells an accented letter in two characters, and other systems in one.

    Args:
        name: One that is not UTF-8, as from an old archive, is read as Windows-1252.
    """
    if name.isascii():
        return name
    if any("\udc80" <= letter <= "\udcff" for letter in name):  # how Python keeps bytes that are not UTF-8
        with suppress(UnicodeEncodeError):
            name = os.fsencode(name).decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", name)
