"""Label photos with a file from `treadle export`. It needs ONNX Runtime, NumPy and Pillow, and no PyTorch.

python examples/onnx_classify.py model.onnx PHOTO...
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def prepared(path, shorter_side, crop_share, size, **_):
    with Image.open(path) as file:
        file.draft(None, (shorter_side, shorter_side))  # a large JPEG decodes faster at a fraction of its size
        image = ImageOps.exif_transpose(file).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if (scale := shorter_side / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
    side = min(image.size) * crop_share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    square = left, top, left + side, top + side
    return np.asarray(image.transform((size, size), Image.Transform.EXTENT, square, Image.Resampling.BILINEAR))


session = onnxruntime.InferenceSession(sys.argv[1])
about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
for path in sys.argv[2:]:
    (probabilities,) = session.run(None, {"images": prepared(path, **about["preprocessing"])[None]})
    print(path, about["classes"][probabilities.argmax()], f"{probabilities.max():.4f}", sep="\t")
