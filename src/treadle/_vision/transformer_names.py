"""Which of timm's models are plain vision transformers, told by their names. It needs no torch."""

import re

DEFAULT_TRANSFORMER = "vit_small_patch14_dinov2.lvd142m"

_PLAIN = re.compile(r"(vit|deit3?)_[a-z0-9]+_patch\d+|test_vit")
_OF_ANOTHER_DESIGN = re.compile(r"distilled|sapiens|lingbot|rope|dinov3|relpos|_xp_|18x2|_dpwee_|_rpn_")


def is_transformer(name: str) -> bool:
    """Return whether a model is a plain vision transformer, as those of DINOv2, CLIP, SigLIP and DeiT are.

    Args:
        name: A timm model's name, or `small`.
    """
    return bool(_PLAIN.match(name)) and not _OF_ANOTHER_DESIGN.search(name)
