"""The joints of the known sets, and the bones between them."""

from collections.abc import Sequence
from itertools import pairwise

_FINGERS = ("thumb", "index", "middle", "ring", "little")


def _hand(root: str, fingers: Sequence[str], each: int) -> list[str]:
    return [root, *(f"{finger}_{number}" for finger in fingers for number in range(1, each + 1))]


ICVL = _hand("palm", _FINGERS, 3)
MSRA = _hand("wrist", [*_FINGERS[1:], "thumb"], 4)
THUMB_FIRST = _hand("wrist", _FINGERS, 4)
NYU = [f"{finger}_{number}" for finger in _FINGERS[:0:-1] for number in (2, 1)]
NYU += ["thumb_3", "thumb_2", "thumb_1", "wrist_a", "wrist_b", "palm"]
NYU_PLACES = [0, 3, 6, 9, 12, 15, 18, 21, 24, 25, 27, 30, 31, 32]


def bones(joints: Sequence[str]) -> list[tuple[int, int]]:
    """Joints whose names begin alike are a finger, in the order of their numbers, which starts at the palm or wrist."""
    root = next((joints.index(name) for name in ("palm", "wrist") if name in joints), None)
    fingers = [
        sorted((name for name in joints if name.startswith(finger)), key=_number) for finger in (*_FINGERS, "pinky")
    ]
    chains = [[root] * (root is not None) + [joints.index(name) for name in finger] for finger in fingers]
    return [(one, other) for chain in chains for one, other in pairwise(chain) if one is not None and other is not None]


def _number(name: str) -> int:
    return int(name[-1]) if name[-1].isdecimal() else 0
