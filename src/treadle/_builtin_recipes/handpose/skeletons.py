"""The joints of the hand pose benchmarks, and the bones between them."""

from collections.abc import Sequence
from itertools import pairwise

_FINGERS = ("thumb", "index", "middle", "ring", "little")


def _hand(root: str, fingers: Sequence[str], joints_per_finger: int) -> list[str]:
    return [root, *(f"{finger}_{number}" for finger in fingers for number in range(1, joints_per_finger + 1))]


ICVL = _hand("palm", _FINGERS, 3)
MSRA = _hand("wrist", [*_FINGERS[1:], "thumb"], 4)
THUMB_FIRST = _hand("wrist", _FINGERS, 4)
NYU = [f"{finger}_{number}" for finger in _FINGERS[:0:-1] for number in (2, 1)]
NYU += ["thumb_3", "thumb_2", "thumb_1", "wrist_a", "wrist_b", "palm"]
NYU_JOINT_INDICES = [0, 3, 6, 9, 12, 15, 18, 21, 24, 25, 27, 30, 31, 32]
"""Which of NYU's 36 joints are the usual 14."""


def bones(joints: Sequence[str]) -> list[tuple[int, int]]:
    """Return the pairs of joints to draw lines between.

    Joints whose names begin alike are a finger, in the order of their numbers. It starts at the palm or the wrist.
    """
    root = next((name for name in ("palm", "wrist") if name in joints), None)
    pairs: list[tuple[int, int]] = []
    for finger in (*_FINGERS, "pinky"):
        chain = sorted((name for name in joints if name.startswith(finger)), key=_number)
        if root:
            chain.insert(0, root)
        pairs += pairwise(map(joints.index, chain))
    return pairs


def _number(name: str) -> int:
    return int(name[-1]) if name[-1].isdecimal() else 0
