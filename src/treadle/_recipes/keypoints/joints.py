"""What follows from the joints' names."""

import re
from collections.abc import Mapping, Sequence

from treadle._formats.labels import label_key
from treadle._formats.tables import column_key
from treadle.errors import SettingError, nearest


def _both(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in ("left", "right")]


COCO = ["nose", *_both("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")]
COCO_LIMBS = [(0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (11, 12), (5, 11), (6, 12)]
COCO_LIMBS += [(joint, joint + 2) for joint in (5, 6, 7, 8, 11, 12, 13, 14)]
MPII = ["right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle", "pelvis", "thorax"]
MPII += ["upper_neck", "head_top", "right_wrist", "right_elbow", "right_shoulder", "left_shoulder", "left_elbow"]
MPII += ["left_wrist"]
MPII_LIMBS = [
    (2, 6),
    (3, 6),
    (7, 12),
    (7, 13),
    *((joint, joint + 1) for joint in (0, 1, 3, 4, 6, 7, 8, 10, 11, 13, 14)),
]
NOT_IN_PCKH = ("pelvis", "thorax")

_COCO_SIGMAS = [0.026, *(sigma for sigma in (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089) for _ in "lr")]
_SIDE = re.compile(r"(?i:left|(?<!b|p)right)|(?<![^\W_])[lLrR](?![^\W\d_])|^[lLrR](?=[A-Z][a-z])|(?<=[a-z])[LR]$")
_OTHER = {"left": "right", "right": "left", "l": "r", "r": "l"}


def mirror_order(joints: Sequence[str], pairs: Sequence[tuple[str, str]] | None) -> list[int] | None:
    """For each joint, the one that takes its place in a mirror; or nothing if the names do not tell."""
    order = list(range(len(joints)))
    if pairs is not None:
        for pair in pairs:
            one, other = (place_of(name, joints, "flip_pairs") for name in pair)
            order[one], order[other] = other, one
        if sorted(order) != list(range(len(joints))):
            raise SettingError("flip_pairs has a joint in two pairs.")
        return order
    places = {name.casefold(): place for place, name in enumerate(joints)}
    for place, name in enumerate(joints):
        mirrored = _SIDE.sub(lambda side: _OTHER[side[0].lower()], name).casefold()
        if mirrored not in places:  # in a mirror it would be a joint that has no name
            return None
        if mirrored == name.casefold():  # `LF_paw` and `RF_paw`, or `lhip` and `rhip`
            swapped = [mirrored[:n] + _OTHER[c] + mirrored[n + 1 :] for n, c in enumerate(mirrored) if c in "lr"]
            mirrored = next((other for other in swapped if other in places), mirrored)
            if mirrored == name.casefold() and {*map(_letters, swapped)} & {*map(_letters, places)}:
                return None  # `paw1LH` and `paw4RH` may be a pair, or may not
        order[place] = places[mirrored]
    return order if order != sorted(order) and [order[place] for place in order] == sorted(order) else None


def _letters(name: str) -> str:
    return re.sub(r"\d", "", name)


def place_of(name: str, joints: Sequence[str], key: str) -> int:
    if name in joints:
        return joints.index(name)
    keys = list(map(label_key, joints))
    if keys.count(label_key(name)) != 1:
        raise SettingError(f"{key} names {name!r}, which is no joint.{nearest(name, joints)}")
    return keys.index(label_key(name))


def weights_of(joints: Sequence[str], groups: Mapping[str, float] | None) -> list[float]:
    """A joint has the weight of the longest key that is part of its name."""
    weights = [1.0] * len(joints)
    for part in sorted(groups or {}, key=len):
        members = [place for place, name in enumerate(joints) if part.casefold() in name.casefold()]
        if not members:
            raise SettingError(f"joint_weights names {part!r}, which is in no joint's name.{nearest(part, joints)}")
        for place in members:
            weights[place] = (groups or {})[part]
    return weights


def lower_half(joints: Sequence[str]) -> list[bool]:
    return [bool(re.search("hip|pelvis|knee|ankle|heel|foot|toe", name.casefold())) for name in joints]


def oks_sigmas(joints: Sequence[str], given: Sequence[float] | None) -> Sequence[float] | None:
    if given is not None:
        if len(given) != len(joints):
            raise SettingError(f"oks_sigmas has {len(given)} numbers for {len(joints)} joints.")
        return given
    known, keys = dict(zip(map(column_key, COCO), _COCO_SIGMAS, strict=True)), list(map(column_key, joints))
    return [known[key] for key in keys] if sorted(keys) == sorted(known) else None
