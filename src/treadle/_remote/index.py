"""A run's index in a store: the objects that hold each of its files. It may be a stranger's, so every name is checked.

`treadle-store/state/` holds `CLAIM.claim` and `CLAIM.beat` for a writer, and `CLAIM.GENERATION.index` for an index.
"""

import re
import secrets
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from treadle._checkpoint.manifest import MANIFEST_FILE, PIN_FILE
from treadle._migration import FORMAT
from treadle._remote.store import MissingObjectError, Store
from treadle._run import names
from treadle._run.reading import MAX_DEPTH
from treadle.errors import RunError, warn

STATE_FOLDER = f"{names.STORE}/state"
FILES_FOLDER = f"{names.STORE}/files"
SAVE_FOLDERS = ("checkpoints", "weights", "frozen")
WEIGHTS_INDEX = f"weights/{names.WEIGHTS_INDEX}"

_CLAIM = r"\d{10}-[0-9a-f]{32}"
_TAG = r"u[0-9a-f]{16}"
_TAGGED_KEY = re.compile(
    rf"checkpoints/step-[\d-]+-{_TAG}/.+|(weights|frozen)/[^/]+-{_TAG}\.\w+|{FILES_FOLDER}/{_TAG}-[^/]+"
)
_UNSAFE_CHARACTER = re.compile(
    r"[\x00-\x1f\\:\ud800-\udfff]" if sys.platform == "win32" else r"[\x00-\x1f\\\ud800-\udfff]"
)
_LOCAL_NAMES = (names.LOCK, names.OWNER, names.STORE)
_READ_ATTEMPTS = 10


def is_safe_name(name: str) -> bool:
    """Return whether a name stays within the folder that it is joined to."""
    parts = name.split("/")
    return len(parts) < MAX_DEPTH and all(part.strip(". ") for part in parts) and not _UNSAFE_CHARACTER.search(name)


def belongs_in_store(name: str) -> bool:
    """Return whether a file of this name may go into a store, and come out of one."""
    return is_safe_name(name) and name.partition("/")[0] not in _LOCAL_NAMES


def _checked_key(key: str) -> str:
    if not is_safe_name(key):
        raise ValueError("it leads out of the run")
    return key


def _checked_name(name: str) -> str:
    if not belongs_in_store(name):
        raise ValueError("it is no name of a run's file")
    return name


_FileName = Annotated[str, AfterValidator(_checked_name)]
_SaveName = Annotated[str, Field(pattern=rf"^(checkpoints/step-[0-9]{{10}}(-[0-9]{{1,9}})?|{WEIGHTS_INDEX})$")]


class Piece(BaseModel, frozen=True):
    """One object."""

    key: Annotated[str, AfterValidator(_checked_key)]
    size: Annotated[int, Field(ge=0)]
    sha256: Annotated[str, Field(pattern=rf"^{names.SHA256.pattern}$")] | None
    """None in a run that was copied into the store by other means."""


class StoredFile(BaseModel, frozen=True):
    """A file is its pieces, one after the other. Only a log has more than one."""

    pieces: list[Piece]
    modified: Annotated[float, Field(ge=0, le=1e10)] = 0

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def sha256(self) -> str | None:
        return self.pieces[0].sha256 if len(self.pieces) == 1 else None


class Save(BaseModel, frozen=True):
    """A checkpoint, or the index of a run without checkpoints, with the weights and frozen tensors that it names."""

    files: dict[_FileName, StoredFile]
    pinned: bool = False


class Index(BaseModel, frozen=True):
    format: int = FORMAT
    lineage: str = ""
    """Stands for the working folder that it was made from."""
    generation: Annotated[int, Field(ge=0)] = 0
    """Counts the indexes of that folder."""
    saves: dict[_SaveName, Save] = {}
    files: dict[_FileName, StoredFile] = {}
    """All that belongs to no save."""

    @property
    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, the oldest first."""
        return sorted(self.saves.keys() - {WEIGHTS_INDEX}, key=position)

    def all_files(self) -> Iterator[tuple[str, StoredFile]]:
        yield from self.files.items()
        for save in self.saves.values():
            yield from save.files.items()

    def object_keys(self) -> set[str]:
        return {piece.key for _, file in self.all_files() for piece in file.pieces}

    def find_checkpoint(self, name: str) -> str | None:
        """Return the checkpoint that is called `name` in the run, or whose folder is called so in the store."""
        for checkpoint in self.checkpoints:
            manifest = self.saves[checkpoint].files.get(manifest_of(checkpoint))
            keys = [piece.key for piece in manifest.pieces] if manifest else []
            if name == checkpoint or manifest_of(name) in keys:
                return checkpoint
        return None


class Version(NamedTuple):
    """An index, and its name in the store. A run that was copied into the store by other means has no name."""

    name: str
    content: Index


def manifest_of(save: str) -> str:
    """Return the name of the file that lists a save's other files."""
    return save if save == WEIGHTS_INDEX else f"{save}/{MANIFEST_FILE}"


def position(checkpoint: str) -> tuple[int, ...]:
    """Orders checkpoints from old to new."""
    return tuple(int(number) for number in checkpoint.split("-")[1:])


def new_tag() -> str:
    return f"u{secrets.token_hex(8)}"


def key_for(name: str, tag: str) -> str:
    """Return the key for a save's file. The tag makes it a key that was never used before."""
    path = PurePosixPath(name)
    if path.parts[0] == "checkpoints":
        key = "/".join(["checkpoints", f"{path.parts[1]}-{tag}", *path.parts[2:]])
    else:
        key = str(path.with_stem(f"{path.stem}-{tag}"))
    return key if re.fullmatch(r"[\w./-]+", key) and is_tagged(key) else loose_key_for(name)


def loose_key_for(name: str) -> str:
    """Return a new key for any other file, or for a piece of a log."""
    ending = re.sub(r"[^A-Za-z0-9.-]", "_", name)[-60:]
    return f"{FILES_FOLDER}/{new_tag()}-{ending}"


def is_tagged(key: str) -> bool:
    """Return whether Treadle has made this key up. No other object is ever pruned."""
    return _TAGGED_KEY.fullmatch(key) is not None


def claims_among(state_names: Collection[str]) -> list[str]:
    """Return the writers' claims, the oldest first."""
    return sorted(name.removesuffix(".claim") for name in state_names if re.fullmatch(rf"{_CLAIM}\.claim", name))


def index_name(claim: str, generation: int) -> str:
    return f"{claim}.{generation:010d}.index"


def newest_version(store: Store) -> Version | None:
    """Return the run as the store has it now, or None if it has none."""
    for _ in range(_READ_ATTEMPTS):
        with suppress(MissingObjectError):  # a live run has replaced the index since it was listed
            return _read_newest(store) or _copied_run(store)
    raise RunError(f"{store.url} lists an index that it does not have. Try again.")


def _read_newest(store: Store) -> Version | None:
    state_names = store.list_folder(STATE_FOLDER)
    claims = claims_among(state_names)
    # An index without its claim is the late write of a process whose run was deleted.
    candidates = [name for name in state_names if name.endswith(".index") and name.partition(".")[0] in claims]
    for name in sorted(filter(is_safe_name, candidates), reverse=True):
        try:
            index = Index.model_validate_json(store.read(f"{STATE_FOLDER}/{name}"))
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "json_invalid":  # where writes are not atomic, it is being written or was cut off
                continue
            place = "/".join(map(str, first["loc"]))
            raise RunError(
                f"The index of {store.url} is damaged, or of a later Treadle: {place}: {first['msg']}."
            ) from None
        if index.format > FORMAT:
            raise RunError(
                f"{store.url} has format {index.format}, and this Treadle reads up to {FORMAT}. Upgrade Treadle."
            )
        return Version(name, index)
    return None


def _copied_run(store: Store) -> Version | None:
    """Return an index for a run's folder that was copied into the store as it is."""
    if names.METADATA not in store.list_folder():
        return None
    sizes = store.list_all()
    if any(map(is_tagged, sizes)):
        if version := _read_newest(store):  # the run has begun just now
            return version
        raise RunError(f"{store.url} has lost its index in {STATE_FOLDER}. Put that back, or delete the whole run.")
    files = {}
    for key, size in sizes.items():
        if belongs_in_store(key):
            files[key] = StoredFile(pieces=[Piece(key=key, size=size, sha256=None)])
        elif not is_safe_name(key):
            warn(f"Left out: {key!r} in {store.url} is no name for a file.")
    shared = {name: file for name, file in files.items() if name.startswith(("weights/", "frozen/"))}
    saves = {WEIGHTS_INDEX: Save(files=dict(shared))} if WEIGHTS_INDEX in shared else {}
    shared.pop(WEIGHTS_INDEX, None)
    for name in files:
        if match := re.fullmatch(rf"(checkpoints/{names.CHECKPOINT.pattern})/{MANIFEST_FILE}", name):
            own = {key: file for key, file in files.items() if key.startswith(f"{match[1]}/")}
            is_pinned = own.pop(f"{match[1]}/{PIN_FILE}", None) is not None
            saves[match[1]] = Save(files=own | shared, pinned=is_pinned)
    others = {name: file for name, file in files.items() if name.partition("/")[0] not in SAVE_FOLDERS}
    return Version("", Index(saves=saves, files=others))
