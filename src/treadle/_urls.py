"""Telling a URL from a path, and naming a local copy of a run by the URL that the user knows it by."""

import os
import re
from pathlib import Path

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.:-]+)://(?P<rest>.*)", re.DOTALL)
_URL_AS_PATH = re.compile(r"(?P<scheme>[A-Za-z][\w+.:-]+):[/\\](?P<rest>.*)", re.DOTALL)
"""`Path("s3://bucket")` drops a slash. A Windows drive has only one letter."""
_USER_OR_QUERY = re.compile(r"(?<=:/)(/?)(?:[^\s/@]*|[^\s/:@]*:[^\s@]*)@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")

urls_by_folder: dict[Path, str] = {}
"""The URL of each local folder that stands for one in a store."""


def as_url(location: str | os.PathLike[str]) -> str | None:
    """Return the URL that the user has given, also if it has been through `Path`. Return None for a local path."""
    text = os.fspath(location)
    if match := _URL.fullmatch(text):
        return f"{match['scheme'].lower()}://{match['rest']}"
    if match := _URL_AS_PATH.fullmatch(text):
        scheme = match["scheme"].lower()
        root = "/" if scheme == "file" else ""
        return f"{scheme}://{root}{match['rest'].replace(os.sep, '/')}"
    return None


def without_credentials(text: str) -> str:
    """Return the text without the user, the password and the query of any URL in it."""
    return _USER_OR_QUERY.sub(lambda match: match[1] or "", text)


def url_of(path: Path) -> str | None:
    """Return the URL that a local path stands for, if it stands for one."""
    if urls_by_folder:
        for folder in (path, *path.parents):
            if url := urls_by_folder.get(folder):
                return "/".join([url, *path.relative_to(folder).parts])
    return None


def with_urls(message: str) -> str:
    """Return the message with the URL in place of each folder that stands for one."""
    for folder, url in list(urls_by_folder.items()):
        message = message.replace(str(folder), url)
    return message
