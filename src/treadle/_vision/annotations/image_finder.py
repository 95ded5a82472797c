"""Finding the image files that annotations name."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from treadle._run.files import write_atomically
from treadle._run.user_cache import cache_folder
from treadle._vision.annotations.labelme import embedded_image
from treadle._vision.annotations.shapes import Annotations
from treadle._vision.files import FileFinder, locate
from treadle.errors import DataError

_UPLOAD_PREFIX = re.compile(r"^(?!(19|20)[0-9]{2}[01][0-9][0-3][0-9])[0-9a-f]{8}(-|__)")
"""What Label Studio puts before the name of a file, in each format that it exports. A date is none."""


class ImageFinder:
    """Finds images by the names in a file of annotations, which may be another machine's paths or addresses.

    Args:
        images: The image files that are here.
        root: The data's folder.
    """

    def __init__(self, images: Sequence[Path], root: Path) -> None:
        self._root = root
        self._finder = FileFinder(images)
        self._by_real_path = {image.resolve(): image for image in images}
        self._by_uploaded_name = defaultdict(list)
        for image in images:
            names = {image.name, image.stem, _UPLOAD_PREFIX.sub("", image.name)}
            for name in set(map(_uploaded_name, names)):
                self._by_uploaded_name[name].append(image)

    def find(self, name: str, annotations: Annotations, prefer: Callable[[Path], bool] = bool) -> Path | None:
        """Return an image's file, or None if there is none. Raise a `DataError` if several fit.

        An image that is only inside LabelMe's file is unpacked into the user's cache folder.

        Args:
            name: As the annotations give it.
            annotations: Those that name it.
            prefer: Tells the likelier among several files of that name, such as those in the folder of a split.
        """
        path = annotations.path
        exact = locate(name, [path.parent, path.parent / "images", self._root])
        if exact and exact.resolve() in self._by_real_path:
            return self._by_real_path[exact.resolve()]
        base_name = PurePosixPath(name.replace("\\", "/")).name
        candidates = self._finder.candidates(name) or self._finder.by_stem(name)
        candidates = candidates or self._finder.candidates(unquote(name))
        if annotations.format == "Label Studio":
            candidates = candidates or self._finder.candidates(base_name)
        if annotations.format == "Label Studio" or _UPLOAD_PREFIX.match(base_name):
            candidates = candidates or self._uploaded_as(base_name)
        if annotations.format == "LabelMe":  # both files may have been renamed
            candidates = candidates or self._finder.by_stem(f"{path.parent.name}/{path.stem}")
            if not candidates:
                return _unpacked(path, PurePosixPath(base_name).suffix)
        candidates = [image for image in candidates if image.is_relative_to(path.parent)] or candidates
        candidates = list(filter(prefer, candidates)) or candidates
        if len(candidates) > 1:
            raise DataError(f"{path}: {name!r} could be {candidates[0]} or {candidates[1]}. Write its folder too.")
        return next(iter(candidates), None)

    def _uploaded_as(self, name: str) -> list[Path]:
        """Return the files that Label Studio may have given a name. One with another prefix is another upload."""
        key = _uploaded_name(_UPLOAD_PREFIX.sub("", name))
        images = self._by_uploaded_name.get(key, [])
        if _UPLOAD_PREFIX.match(name):
            return [image for image in images if key in (_uploaded_name(image.name), _uploaded_name(image.stem))]
        return images


def _uploaded_name(name: str) -> str:
    """Return what a file's name shares with its name in Label Studio, which also replaces spaces and drops signs."""
    return re.sub(r"[^\w.-]", "", name.replace(" ", "_")).casefold()


def _unpacked(path: Path, suffix: str) -> Path | None:
    content = embedded_image(path)
    if content is None:
        return None
    suffix = suffix if re.fullmatch(r"\.\w{3,4}", suffix) else ".png"
    image = cache_folder("embedded") / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    if not image.exists():
        write_atomically(image, content)
    return image
