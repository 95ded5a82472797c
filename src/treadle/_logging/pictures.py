"""A run's pictures: `pictures/NAME/step-N.jpg`. Like the logs, they are cut back to the checkpoint at a resume."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treadle._run import names
from treadle._run.files import PARTIAL
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of
from treadle.errors import SettingError


class Picture(NamedTuple):
    name: str
    width: int
    height: int
    jpeg: bytes

    @classmethod
    def encoded(cls, name: str, image: Any) -> "Picture":
        import numpy as np
        from PIL import Image

        if not re.fullmatch(r"\w[\w-]{0,99}", name):
            raise SettingError(f"A picture cannot be called {name!r}. Use a word such as 'masks'.")
        if not isinstance(image, Image.Image):
            pixels = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
            if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)) or not pixels.size:
                raise SettingError(
                    f"The picture {name!r} is {pixels.dtype} of shape {pixels.shape}. Give a Pillow image, or uint8 of "
                    "shape (height, width, 3) or (height, width)."
                )
            image = Image.fromarray(pixels)
        image.convert("RGB").save(out := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        return cls(name, image.width, image.height, out.getvalue())

    def save(self, run: Path, step: int) -> None:
        inventory = inventory_of(run)
        choices = names.numbered(run / "pictures" / self.name / f"step-{step:010d}.jpg")
        path = next(path for path in choices if not inventory.is_foreign(path))
        inventory.write_result(path, self.jpeg, durable=False)


def clear_after(run: Path, step: int) -> None:
    """Remove the run's own pictures of later steps, and those that a kill left half written."""
    inventory = inventory_of(run)
    for path in run.glob("pictures/*/*step-*.jpg*"):
        if (match := names.PICTURE.fullmatch(path.name)) and int(match["step"]) > step:
            inventory.remove(path)
        elif re.fullmatch(rf"\.{names.PICTURE.pattern}{re.escape(PARTIAL)}", path.name):
            require_still_ours(path)
            with suppress(OSError):
                path.unlink()
