"""`ImageTable`, a table whose rows name image files."""

import re
from pathlib import Path

from treadle._formats.headings import IMAGE_HEADINGS
from treadle._formats.tables import Row, column_key, spread_rows, table_stem
from treadle._recipes.tables.table import Table
from treadle._vision.files import locate
from treadle.errors import DataError

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
"""Those that are tried for a name which has none."""


class ImageTable(Table):
    """A `Table` whose rows name images. They lie beside it, in `images/`, or in a folder named after the table."""

    def image_of(self, row: Row, column: int) -> Path:
        """Return the image that a row names, with or without its suffix. Raise unless there is exactly one.

        Args:
            row: One of `rows`.
            column: The column of images.
        """
        name = row.cell(column)
        if path := self.find_image(name):
            return path
        location = f"{self.path}, line {row.line}"
        images = self._images_with_stem(name)
        if len(images) > 1:
            raise DataError(f"{location}: {name!r} could be {images[0]} or {images[1]}. Write its suffix.")
        if not images:
            folder = self.path.parent.resolve()
            raise DataError(f"{location}: there is no file {name[:200]!r}. Paths are taken from {folder}.")
        return images[0]

    def find_image(self, name: str) -> Path | None:
        """Return the file that a cell names, or `None` if there is none.

        Args:
            name: The cell's text, with the file's suffix.
        """
        stem = table_stem(self.path)
        return locate(name, [self.path.parent / folder for folder in ("", "images", stem, f"{stem}_images")])

    def image_column(self) -> int | None:
        """Return the likeliest column of images. In `id,image_id` either may be the one, so the files decide."""
        keys = [column_key(cell) for cell in self.header]
        columns = [keys.index(heading) for heading in IMAGE_HEADINGS if heading in keys]
        for find in (self.find_image, self._images_with_stem):
            for column in columns:
                if any(find(row.cell(column)) for row in spread_rows(self.rows)):
                    return column
        return next(iter(columns), None)

    @staticmethod
    def is_file_name(text: str) -> bool:
        """Return whether a cell ends as a file's name does: in a dot, a letter, and one to three more characters.

        Args:
            text: The cell's text.
        """
        return bool(re.search(r".\.[^\W\d_]\w{1,3}$", text))

    def _images_with_stem(self, stem: str) -> list[Path]:
        images = (
            self.find_image(stem + suffix) or self.find_image(stem + suffix.upper()) for suffix in _IMAGE_SUFFIXES
        )
        return [image for image in images if image]
