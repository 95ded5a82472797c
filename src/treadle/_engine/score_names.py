"""The names of the history's scores: `SET/SCORE`, as in `train/loss`, `val/accuracy` and `val_ema/accuracy`.

Users write these names, in `monitor=` and in their callbacks, so this is where they are taken apart.
"""

_EMA_SUFFIX = "_ema"


def ema_set_name(set_name: str) -> str:
    """Return the name under which a validation set is scored with the EMA of the weights."""
    return set_name + _EMA_SUFFIX


def is_ema_set_name(set_name: str) -> bool:
    return set_name.endswith(_EMA_SUFFIX)


def is_ema_score(name: str) -> bool:
    set_name, _, _ = name.partition("/")
    return is_ema_set_name(set_name)


def is_training_score(name: str) -> bool:
    set_name, separator, _ = name.partition("/")
    return set_name == "train" and bool(separator)
