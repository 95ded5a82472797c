"""Label photos with a file from `treadle export`. It needs ONNX Runtime, NumPy and Pillow, and no PyTorch.

python examples/onnx_classify.py model.onnx PHOTO...

It reads what Pillow does: pictures of 8 bits, and grey ones of any depth.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

BILINEAR = Image.Resampling.BILINEAR


def as_bytes(file, ranges):
    """A picture with 0 to 255 in each band. `ranges` is there if the model was trained on deeper ones."""
    image = ImageOps.exif_transpose(file)
    if (image.mode.startswith("I") or image.mode == "F") != bool(ranges):
        sys.exit(f"{file.filename} is not of the training images' type.")
    if ranges:
        levels = np.interp(np.asarray(image, float), ranges[0], np.linspace(0, 255, len(ranges[0])))
        image = Image.fromarray(np.nan_to_num(levels, nan=255).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def whole_frame(file, largest, size, ranges=None, **_):
    file.draft(None, largest)  # a large JPEG decodes faster at a fraction of its size
    image = as_bytes(file, ranges)
    image = image.resize(tuple(map(min, image.size, largest)), BILINEAR)
    return image.transform(tuple(size), Image.Transform.EXTENT, (0, 0, *image.size), BILINEAR)


def middle_square(file, shorter_side, crop_share, size, ranges=None, **_):
    """For a run with framing=centre."""
    file.draft(None, (shorter_side, shorter_side))
    image = as_bytes(file, ranges)
    if (scale := shorter_side / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), BILINEAR)
    side = min(image.size) * crop_share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return image.transform((size, size), Image.Transform.EXTENT, (left, top, left + side, top + side), BILINEAR)


session = onnxruntime.InferenceSession(sys.argv[1])
metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
preprocessing = metadata["preprocessing"]
if preprocessing.get("bands", 3) not in ((1,) if "ranges" in preprocessing else (1, 3)):
    sys.exit("Pillow cannot read this model's bands. Read them with tifffile, and follow the model's preprocessing.")
prepare = middle_square if "crop_share" in preprocessing else whole_frame
for path in sys.argv[2:]:
    with Image.open(path) as file:
        pixels = np.asarray(prepare(file, **preprocessing))
    probabilities, *decision = (output[0] for output in session.run(None, {"images": pixels[None]}))
    predicted = decision[0] if decision else probabilities.argmax()  # an index, or a boolean for each label
    indices = np.flatnonzero(predicted) if predicted.ndim else [predicted]
    print(path, *(f"{metadata['classes'][index]}\t{probabilities[index]:.4f}" for index in indices), sep="\t")
