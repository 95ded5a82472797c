"""Reading a run in a store: the files that a reader needs are fetched into a temporary folder, which is a local run.

Tensors are kept in a cache, so that the processes of one machine download each of them once.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from treadle._checkpoint.manifest import EXTRAS_SUFFIX, STATE_FILE, read_manifest, read_weights_index
from treadle._remote.cleaning import clean_idle_homes
from treadle._remote.download import DamagedObjectError, Downloader, link_or_copy
from treadle._remote.index import WEIGHTS_INDEX, Index, StoredFile, is_safe_name, manifest_of, newest_version
from treadle._remote.lease import has_live_writer
from treadle._remote.location import Location, folder_name, home_of, locate, make_home, working_folder
from treadle._remote.store import MissingObjectError, Store, open_store
from treadle._remote.writer import is_open
from treadle._run import names
from treadle._run.files import make_folder, reporting_write_errors, write_atomically
from treadle._run.lock import held_elsewhere, is_held, waiting_for_lock
from treadle._run.reading import MAX_DEPTH
from treadle._urls import urls_by_folder
from treadle.errors import RunError, TreadleError, warn

_ALWAYS_FETCHED = (names.METADATA, names.INVENTORY)
_ABANDONED_SECONDS = 2 * 24 * 3600
_FETCH_ATTEMPTS = 10


@dataclass(frozen=True)
class Needs:
    """What a reader needs besides `run.json`."""

    files: Callable[[str], bool] = lambda name: False
    """Chooses by name among the files that belong to no save."""
    of_checkpoint: Callable[[str], bool] | None = None
    """Chooses among the files of the newest checkpoint, or of the one that was named."""
    label: str | None = None
    """If the run has kept weights under this label, they are fetched in place of the checkpoint.

    An empty label stands for the default: the best weights of a run, or a checkpoint's own.
    """


METADATA = Needs(of_checkpoint=lambda name: name.endswith("/manifest.json"))
STATE = Needs(of_checkpoint=lambda name: name.endswith(("/manifest.json", f"/{STATE_FILE}")))
CHECKPOINT = Needs(of_checkpoint=lambda name: True)
PARENT = Needs(files=lambda name: name == "steps.jsonl", of_checkpoint=lambda name: True)
ALL_WEIGHTS = replace(
    CHECKPOINT, files=lambda name: name == names.CALIBRATION or (name.startswith("slimming/") and name.count("/") == 1)
)
SUMMARY = Needs(files=lambda name: name in ("history.csv", "timing.jsonl", *names.RESULTS))
REPORT = Needs(files=lambda name: name in (*names.LOGS, *names.DETAILS, *names.RESULTS) or name.startswith("pictures/"))


def weights(label: str | None = None) -> Needs:
    """Return what it takes to load the weights with this label, or by default the best."""
    return replace(ALL_WEIGHTS, label=label or "")


@contextmanager
def fetched(path: Path, needs: Needs) -> Iterator[Path]:
    """Yield a local path for a result of `local_path`. If the store has nothing there, it does not exist."""
    location = locate(path)
    if location is None or (is_open(working_folder(location.run)) and (path.exists() or not location.inner)):
        yield path
        return
    with _temporary_folder(location.run) as folder:
        with open_store(location.run) as store:
            inner = _fetch(store, location, needs, folder)
        path = folder / inner
        if path.suffix == ".safetensors" and not folder.exists() and needs.label is not None:
            _fetch_bare_file("/".join(filter(None, location)), path)
        yield path


@contextmanager
def fetched_runs(path: Path, needs: Needs) -> Iterator[Path]:
    """Yield a local folder with the run that `path` stands for, or with all the runs below it."""
    location = locate(path)
    if location is None:
        yield path
        return
    with _temporary_folder(location.run) as folder, ExitStack() as stack:
        with open_store(location.run) as root:
            keys = list(_find_runs(root, ""))
            for key in keys:
                store = root.within(key)
                try:
                    _fetch(store, Location(store.url, ""), needs, folder / key)
                    if has_live_writer(store):
                        held_elsewhere.add(folder / key)
                        stack.callback(held_elsewhere.discard, folder / key)
                except RunError as error:
                    if len(keys) == 1:
                        raise
                    shutil.rmtree(folder / key, ignore_errors=True)
                    warn(f"Left out: {error}")
        yield folder


def _fetch_bare_file(url: str, path: Path) -> None:
    """Download a file of weights that belongs to no run, if it exists."""
    folder, _, name = url.rpartition("/")
    make_folder(path.parent)
    with open_store(folder) as store:
        try:
            store.download(name, path)
        except MissingObjectError:
            path.unlink(missing_ok=True)


def _find_runs(store: Store, key: str) -> Iterator[str]:
    entries = store.list_folder(key)
    if names.METADATA in entries or names.STORE in entries:
        yield key
    elif key.count("/") < MAX_DEPTH:
        for name, is_folder in sorted(entries.items()):
            if is_folder and is_safe_name(name) and not name.startswith("."):
                yield from _find_runs(store, f"{key}/{name}".removeprefix("/"))


@contextmanager
def _temporary_folder(url: str) -> Iterator[Path]:
    """Yield a path that stands for `url` in messages. Nothing is there yet."""
    views = make_home(url) / "views"
    with reporting_write_errors(views):
        clean_idle_homes(views.parent.parent)
        views.mkdir(exist_ok=True)
        for view in views.iterdir():
            with suppress(OSError):
                if time.time() - view.stat().st_mtime > _ABANDONED_SECONDS:  # its process was killed
                    shutil.rmtree(view)
        view = Path(tempfile.mkdtemp(dir=views))
    folder = view / folder_name(url)
    urls_by_folder[folder] = url
    owner = os.getpid()
    try:
        yield folder
    except TreadleError as error:
        error.args = (str(error),)  # while the folder still has its URL
        raise
    finally:
        del urls_by_folder[folder]
        if os.getpid() == owner:
            shutil.rmtree(view, ignore_errors=True)


def _fetch(store: Store, location: Location, needs: Needs, folder: Path) -> str:
    """Fill the folder, and return the path within it that the location names."""
    version = newest_version(store)
    for _ in range(_FETCH_ATTEMPTS):
        if version is None or not version.content.files:
            return location.inner
        try:
            with _caching_downloader(store, version.content, folder, needs) as downloader:
                return _fetch_from(downloader, version.content, location.inner, needs)
        except DamagedObjectError as error:
            shutil.rmtree(folder, ignore_errors=True)
            newer = newest_version(store)
            if newer and newer.name == version.name:  # so it is not that a live run has pruned the object
                checkpoints = version.content.checkpoints
                if location.inner or len(checkpoints) < 2 or error.file_name in version.content.files:
                    raise
                warn(f"{error} Falling back to the checkpoint before it.")
                saves = {name: save for name, save in version.content.saves.items() if name != checkpoints[-1]}
                newer = version._replace(content=version.content.model_copy(update={"saves": saves}))
            version = newer
    raise RunError(f"{store.url} is saved faster than it can be read here. Name a pinned checkpoint, or try later.")


def _fetch_from(downloader: Downloader, index: Index, inner: str, needs: Needs) -> str:
    downloader.require(
        {name: file for name, file in index.files.items() if name in _ALWAYS_FETCHED or needs.files(name)}
    )
    _note_last_activity(downloader.folder, index)
    if needs.of_checkpoint is None:
        return inner
    is_chosen = needs.of_checkpoint
    wants_kept_weights = needs.label is None or (bool(inner) and needs.label not in ("", "last", "ema"))

    def is_wanted(name: str) -> bool:
        return is_chosen(name) and (wants_kept_weights or not name.startswith("weights/"))

    if inner.startswith("weights/"):
        return _fetch_weights_file(downloader, index, inner) if needs.label is not None else inner
    if inner:
        named = "/".join(inner.split("/")[:2])
        checkpoint = index.find_checkpoint(named)
        if checkpoint is None:
            downloader.require({name: file for name, file in index.all_files() if name.endswith("/manifest.json")})
            return inner  # the reader's error lists the checkpoints that there are
        inner = inner.replace(named, checkpoint)
    else:
        checkpoint = next(reversed(index.checkpoints), None)
        newest_save = WEIGHTS_INDEX if WEIGHTS_INDEX in index.saves else checkpoint
        if (
            newest_save
            and needs.label is not None
            and _fetch_label(downloader, index, newest_save, needs.label or "best")
        ):
            return inner
        if newest_save == WEIGHTS_INDEX:
            downloader.require(_only(index, WEIGHTS_INDEX, lambda name: name == WEIGHTS_INDEX or is_wanted(name)))
    if checkpoint:
        downloader.require(_only(index, checkpoint, is_wanted))
    return inner


def _fetch_label(downloader: Downloader, index: Index, save: str, label: str) -> bool:
    """Fetch the weights with this label and return True, unless there are none.

    A checkpoint's manifest becomes the folder's index of weights, so that no reader asks for the optimizer's state.
    """
    folder = downloader.folder
    downloader.require(_only(index, save, lambda name: name == manifest_of(save)))
    manifest = read_weights_index(folder / save) if save == WEIGHTS_INDEX else read_manifest(folder / save)
    kept = manifest["kept"]
    if label not in kept:
        return False
    chosen = [f"weights/{kept[name]}" for name in (label, label + EXTRAS_SUFFIX) if name in kept]
    downloader.require(_only(index, save, partial(_belongs_to_weights, chosen)))
    if save != WEIGHTS_INDEX:
        write_atomically(folder / WEIGHTS_INDEX, (folder / manifest_of(save)).read_bytes())
    return True


def _fetch_weights_file(downloader: Downloader, index: Index, inner: str) -> str:
    """Fetch the file that is called `inner` in the run or in the store, and return its name in the run."""
    for save_name, save in index.saves.items():
        for name, file in save.files.items():
            if inner in (name, *(piece.key for piece in file.pieces)):
                downloader.require({name: file} | _only(index, save_name, partial(_belongs_to_weights, [name])))
                return name
    return inner


def _belongs_to_weights(weights_files: list[str], name: str) -> bool:
    """A file of weights may need frozen tensors, and files beside it whose names begin as its own does."""
    return name.startswith(("frozen/", *(file.removesuffix(".safetensors") for file in weights_files)))


def _only(index: Index, save: str, is_wanted: Callable[[str], bool]) -> dict[str, StoredFile]:
    return {name: file for name, file in index.saves[save].files.items() if is_wanted(name)}


def _note_last_activity(folder: Path, index: Index) -> None:
    """Readers tell by the date of `log.txt` when a run was last seen, so an empty one stands in for it."""
    modified = max(file.modified for file in index.files.values())
    path = folder / "log.txt"
    with suppress(OSError):
        if modified and not path.exists():
            path.touch()
            os.utime(path, (modified, modified))


@contextmanager
def _caching_downloader(store: Store, index: Index, folder: Path, needs: Needs) -> Iterator[Downloader]:
    """Yield a downloader that uses this machine's copies of the tensors, and afterwards keep the new ones."""
    cache = home_of(store.url) / "objects"
    downloader = Downloader(store, folder, lambda name, sha256: [cache / sha256, working_folder(store.url) / name])
    if needs.of_checkpoint is None:
        yield downloader
        return
    with waiting_for_lock(cache.with_name("objects.lock")):
        tensors = [(name, file.sha256) for name, file in index.all_files() if name.endswith(".safetensors")]
        in_use = {sha256 for _, sha256 in tensors}
        for path in cache.glob("*"):
            if path.name not in in_use:
                path.unlink(missing_ok=True)
        yield downloader
        if not is_held(cache.with_name("writer")):  # or the cache would keep what the run here is about to prune
            with suppress(OSError):
                cache.mkdir(exist_ok=True)
                for name, sha256 in tensors:
                    if sha256 and (folder / name).exists() and not (cache / sha256).exists():
                        link_or_copy(folder / name, cache / sha256)
