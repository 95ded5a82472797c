"""A run's pictures: `pictures/NAME/step-N.jpg`. Like the logs, they are cut back to the checkpoint at a resume."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle._run import names
from treadle._run.files import PARTIAL
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of
from treadle.errors import SettingError


class Picture(NamedTuple):
    """A logged image, encoded as a JPEG."""

    name: str
    width: int
    height: int
    jpeg: bytes

    @classmethod
    def from_image(cls, name: str, image: object) -> "Picture":
        """Encode a Pillow image, a matplotlib figure, or a tensor or an array of one picture or of a batch."""
        from treadle._logging.pixels import to_rgb_image  # NumPy and Pillow are slow to import

        if not re.fullmatch(r"\w[\w-]{0,99}", name):
            raise SettingError(f"A picture cannot be called {name!r}. Use a word such as 'masks'.")
        rgb_image = to_rgb_image(name, image)
        buffer = io.BytesIO()
        rgb_image.save(buffer, "JPEG", quality=88, subsampling=0)
        return cls(name, rgb_image.width, rgb_image.height, buffer.getvalue())

    def save(self, run: Path, step: int) -> None:
        """Write the picture into the run, under a numbered name if a file of the user's has the plain one."""
        inventory = inventory_of(run)
        candidates = names.numbered(run / "pictures" / self.name / f"step-{step:010d}.jpg")
        path = next(path for path in candidates if not inventory.is_foreign(path))
        inventory.write_result(path, self.jpeg, durable=False)


def clear_after(run: Path, step: int) -> None:
    """Remove the run's own pictures of later steps, and those that a kill left half written."""
    inventory = inventory_of(run)
    for path in run.glob("pictures/*/*step-*.jpg*"):
        match = names.PICTURE.fullmatch(path.name)
        if match and int(match["step"]) > step:
            inventory.remove(path)
        elif re.fullmatch(rf"\.{names.PICTURE.pattern}{re.escape(PARTIAL)}", path.name):
            require_still_ours(path)
            with suppress(OSError):
                path.unlink()
