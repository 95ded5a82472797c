"""Image classification, from a folder per class or a CSV of paths and labels.

Start reading at `recipe.py`, which ties the other files together:

    `settings.py`  The keys that the user can give, such as `image_size=224`.
    `listing.py`   Finding the images and their labels.
    `label_*.py`   Reading a table, in which an image may have several labels.
    `targets.py`   The labels as tensors, and the loss for several.
    `facts.py`     What a run learns from its training data and stores, such as the classes.
    `dataset.py`   Decoding, resizing and augmentation.
    `crops.py`     The crops of `framing=centre`.
    `network.py`   The model.
    `outputs.py`   The files of `treadle predict`.
"""
