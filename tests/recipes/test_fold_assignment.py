"""Which samples each fold holds out, against scikit-learn's splitters."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import nn

from treadle._recipes.image.rescaling import Rescaled
from treadle.errors import DataError
from treadle.recipes import Settings
from treadle.recipes.splits import SplitItem, SplitTerms, clusters_of, split_items


def splits_by_fold(items, num_folds, copies=None, terms=None, **settings):
    copies = copies or list(range(len(items)))
    return np.array(
        [
            split_items(items, copies, Settings(folds=num_folds, fold=fold, **settings), terms or SplitTerms()).splits
            for fold in range(1, num_folds + 1)
        ]
    )


def class_counts(labels, held_out):
    """Return an array of (classes, folds)."""
    return np.array([np.bincount(labels[indices], minlength=labels.max() + 1) for indices in held_out]).T


@pytest.mark.parametrize("num_folds", [2, 5, 7])
def test_without_groups_the_folds_have_the_class_counts_of_stratified_k_fold(num_folds):
    labels = np.random.default_rng(0).choice(4, 203, p=[0.6, 0.25, 0.1, 0.05])
    splits = splits_by_fold([SplitItem(str(n), stratum=label) for n, label in enumerate(labels)], num_folds)
    assert ((splits == "test").sum(0) == 1).all()
    assert (splits == "val").any(1).all()
    ours = class_counts(labels, splits == "test")
    theirs = class_counts(labels, [test for _, test in StratifiedKFold(num_folds).split(labels, labels)])
    assert np.array_equal(np.sort(ours, 1), np.sort(theirs, 1))
    assert sorted(ours.sum(0)) == sorted(theirs.sum(0))


def test_groups_stay_whole_and_the_classes_are_as_even_as_with_stratified_group_k_fold():
    def unevenness(counts):
        return (counts / counts.sum(1, keepdims=True)).std(1).mean()

    ours = []
    theirs = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(40), rng.integers(1, 12, 40))
        labels = np.where(rng.random(len(groups)) < 0.7, groups % 3, rng.integers(0, 3, len(groups)))
        items = [SplitItem(str(n), None, str(groups[n]), label) for n, label in enumerate(labels)]
        splits = splits_by_fold(items, 5)
        assert ((splits == "test").sum(0) == 1).all()
        assert all(len(set(fold[groups == group])) == 1 for fold in splits for group in range(40))
        ours.append(unevenness(class_counts(labels, splits == "test")))
        held_out = [test for _, test in StratifiedGroupKFold(5).split(labels, labels, groups)]
        theirs.append(unevenness(class_counts(labels, held_out)))
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


def test_copies_share_a_fold_and_the_seed_decides_the_folds():
    items = [SplitItem(str(n)) for n in range(40)]
    copies = [n - n % 2 for n in range(40)]
    splits = splits_by_fold(items, 4, copies)
    assert np.array_equal(splits[:, ::2], splits[:, 1::2])
    assert np.array_equal(splits, splits_by_fold(items, 4, copies, seed=3, split_seed=0))
    assert not np.array_equal(splits, splits_by_fold(items, 4, copies, seed=3))


def test_the_datas_val_split_joins_the_folds_and_its_test_split_and_their_copies_stay_out():
    items = [SplitItem(str(n), split) for n, split in enumerate(["train"] * 20 + ["val"] * 5 + ["test"] * 5)]
    splits = splits_by_fold(items, 3, [*range(29), 0])
    assert (splits == "test").sum(0).tolist() == [0] + [1] * 24 + [0] * 5
    assert set(splits[:, [0, *range(25, 30)]].ravel()) == {None}


def test_what_has_shaped_the_initial_weights_is_never_held_out():
    earlier = ["train"] * 10 + ["val"] * 2 + ["test"] * 4 + [None] * 14
    splits = splits_by_fold([SplitItem(str(n), earlier_split=split) for n, split in enumerate(earlier)], 3)
    assert (splits == "test").sum(0).tolist() == [0] * 12 + [1] * 18


def test_a_fold_of_one_group_is_one_cluster_and_too_few_groups_are_refused():
    items = [SplitItem(str(n), group=f"site {n % 3}") for n in range(30)]
    fold = splits_by_fold(items, 3)[0].tolist()
    clusters = clusters_of(items, range(30), fold, is_fold=True)
    assert len({clusters[item.name] for item, split in zip(items, fold, strict=True) if split == "test"}) == 1
    with pytest.raises(DataError, match=r"folds=4 needs 4 groups or more, .* there are 3\. Give folds=3 or fewer"):
        splits_by_fold(items, 4)


def test_each_fold_gets_the_groups_that_it_needs_beside_a_huge_one():
    groups = np.array(["huge"] * 100 + [str(n // 2) for n in range(22)])
    items = [SplitItem(str(n), group=group) for n, group in enumerate(groups)]
    splits = splits_by_fold(items, 3, terms=SplitTerms(fewest_groups=2))
    assert min(len(set(groups[fold == "test"])) for fold in splits) == 2


def test_a_fold_gets_deep_images_on_its_own_scale():
    values = np.linspace(120, 880, 500)

    def levels(knots):
        return np.interp(values, knots, np.linspace(0, 255, len(knots))).round().astype(np.uint8)

    given = [[0, 1000], [100, 400, 900]]
    own = [[100, 900], [0, 1000]]
    images = torch.from_numpy(np.stack([levels(knots) for knots in given], 1))[None, None]
    expected = np.stack([levels(knots) for knots in own], 1)
    assert np.abs(Rescaled(nn.Identity(), own, given)(images)[0, 0].numpy().astype(int) - expected).max() <= 1
