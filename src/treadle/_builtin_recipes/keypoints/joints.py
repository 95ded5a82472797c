"""What follows from the joints' names: COCO's and MPII's skeletons, flip pairs, loss weights and OKS sigmas."""

import re
from collections.abc import Collection, Mapping, Sequence

from treadle.errors import SettingError, did_you_mean
from treadle.recipes.tables import column_key, label_key


def _left_and_right(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in ("left", "right")]


COCO = ["nose", *_left_and_right("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")]
COCO_LIMBS = [(0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (11, 12), (5, 11), (6, 12)]
COCO_LIMBS += [(joint, joint + 2) for joint in (5, 6, 7, 8, 11, 12, 13, 14)]
MPII = ["right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle", "pelvis", "thorax"]
MPII += ["upper_neck", "head_top", "right_wrist", "right_elbow", "right_shoulder", "left_shoulder", "left_elbow"]
MPII += ["left_wrist"]
MPII_LIMBS = [(2, 6), (3, 6), (7, 12), (7, 13)]
MPII_LIMBS += [(joint, joint + 1) for joint in (0, 1, 3, 4, 6, 7, 8, 10, 11, 13, 14)]
NOT_IN_PCKH = ("pelvis", "thorax")

_COCO_SIGMAS = [0.026, 0.025, 0.025, 0.035, 0.035]  # the head
_COCO_SIGMAS += [0.079, 0.079, 0.072, 0.072, 0.062, 0.062]  # the arms
_COCO_SIGMAS += [0.107, 0.107, 0.087, 0.087, 0.089, 0.089]  # the legs
_SIDE = re.compile(r"(?i:left|(?<!b|p)right)|(?<![^\W_])[lLrR](?![^\W\d_])|^[lLrR](?=[A-Z][a-z])|(?<=[a-z])[LR]$")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def mirror_order(
    joints: Sequence[str], pairs: Sequence[tuple[str, str]] | None, in_labels: Sequence[tuple[str, str]] = ()
) -> list[int] | None:
    """Return for each joint the index of its mirror image, or `None` if that cannot be known.

    The user's `pairs` are all that there are. Without them, the pairs `in_labels` count, and then the joints' names.
    """
    identity = list(range(len(joints)))
    if pairs is not None:
        order = identity.copy()
        for pair in pairs:
            first, second = (joint_index(name, joints, "flip_pairs") for name in pair)
            order[first] = second
            order[second] = first
        if sorted(order) != identity:
            raise SettingError("flip_pairs has a joint in two pairs.")
        return order
    index_of = {name.casefold(): index for index, name in enumerate(joints)}
    partners = {one: other.casefold() for pair in in_labels for one, other in (pair, pair[::-1])}
    order = []
    for name in joints:
        mirrored = partners.get(name) or _mirrored_name(name, index_of)
        if mirrored is None:
            return None
        order.append(index_of[mirrored])
    swaps_any = order != sorted(order)
    is_symmetric = [order[index] for index in order] == sorted(order)
    return order if swaps_any and is_symmetric else None


def _mirrored_name(name: str, names: Collection[str]) -> str | None:
    """Return which of the case-folded `names` a joint becomes in a mirror, or `None` if that cannot be known."""
    mirrored = _SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).casefold()
    if mirrored not in names:  # in a mirror it would be a joint that has no name
        return None
    if mirrored != name.casefold():
        return mirrored
    # One letter may still tell the side: `LF_paw` and `RF_paw`, or `lhip` and `rhip`.
    swapped = [
        mirrored[:index] + _OTHER_SIDE[letter] + mirrored[index + 1 :]
        for index, letter in enumerate(mirrored)
        if letter in "lr"
    ]
    if partners := [other for other in swapped if other in names]:
        return partners[0]
    if {*map(_without_digits, swapped)} & {*map(_without_digits, names)}:
        return None  # `paw1LH` and `paw4RH` may be a pair, or may not
    return mirrored


def _without_digits(name: str) -> str:
    return re.sub(r"\d", "", name)


def joint_index(name: str, joints: Sequence[str], key: str) -> int:
    """Return the index of the joint that the setting `key` names, however it is spelled."""
    if name in joints:
        return joints.index(name)
    keys = list(map(label_key, joints))
    if keys.count(label_key(name)) != 1:
        raise SettingError(f"{key} names {name!r}, which is no joint.{did_you_mean(name, joints)}")
    return keys.index(label_key(name))


def joint_loss_weights(joints: Sequence[str], groups: Mapping[str, float] | None) -> list[float]:
    """Return each joint's weight in the loss: that of the longest key in `groups` that is part of its name, or 1."""
    groups = groups or {}
    weights = [1.0] * len(joints)
    for part in sorted(groups, key=len):
        members = [index for index, name in enumerate(joints) if part.casefold() in name.casefold()]
        if not members:
            raise SettingError(
                f"joint_weights names {part!r}, which is in no joint's name.{did_you_mean(part, joints)}"
            )
        for index in members:
            weights[index] = groups[part]
    return weights


def lower_half(joints: Sequence[str]) -> list[bool]:
    """Return for each joint whether it is in the lower half of a body."""
    return [bool(re.search("hip|pelvis|knee|ankle|heel|foot|toe", name.casefold())) for name in joints]


def oks_sigmas(joints: Sequence[str], sigmas: Sequence[float] | None) -> Sequence[float] | None:
    """Return the user's OKS sigmas, or else COCO's if these are its joints."""
    if sigmas is not None:
        if len(sigmas) != len(joints):
            raise SettingError(f"oks_sigmas has {len(sigmas)} numbers for {len(joints)} joints.")
        return sigmas
    coco_sigmas = dict(zip(map(column_key, COCO), _COCO_SIGMAS, strict=True))
    keys = list(map(column_key, joints))
    return [coco_sigmas[key] for key in keys] if sorted(keys) == sorted(coco_sigmas) else None
