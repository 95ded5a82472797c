"""A run's pictures: `pictures/NAME/step-N.jpg`. Like the logs, they are cut back to the checkpoint at a resume."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treadle._run.files import write_file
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
        write_file(run / "pictures" / self.name / f"step-{step:010d}.jpg", self.jpeg)


def clear_after(run: Path, step: int) -> None:
    for path in run.glob("pictures/*/*step-*.jpg*"):
        match = re.fullmatch(r"\.?step-(\d+)\.jpg(\.partial)?", path.name)
        if match and (match[2] or int(match[1]) > step):
            with suppress(OSError):
                path.unlink()
