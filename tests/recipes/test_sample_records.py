"""What the records of a run's samples share."""

import numpy as np
import pytest

from treadle._recipes.core import dataset_memory
from treadle._recipes.core.splitting import record
from treadle._recipes.image import manifest
from treadle.errors import RunError


def test_the_stored_codes_of_the_splits_stay():
    assert [record.split_code(split) for split in ("train", "val", "test", None)] == [0, 1, 2, 3]


def test_a_sample_counts_in_the_first_split_that_has_it():
    assert record.first_split([None, "test", "train", "val"]) == "train"
    assert record.first_split([None, "test"]) == "test"
    assert record.first_split([]) is None


def test_no_more_of_a_compressed_array_is_unpacked_than_was_allowed():
    values = np.arange(1000)
    text = record.encode_array(values, compress=True)
    assert record.decode_compressed_array(text, values.dtype, 3).tolist() == [0, 1, 2]


def manifest_row(**fields):
    rows = np.zeros(1, manifest._ROW)
    for name, value in fields.items():
        rows[name] = value
    return record.encode_array(rows)


@pytest.mark.parametrize(
    "facts",
    [
        {"manifest": 7},
        {"manifest": "AAAA"},
        {"manifest": manifest_row(split=9)},
        {"manifest": manifest_row(has_appearance=True)},
        {"appearances": "AAAA"},
    ],
)
def test_a_damaged_record_of_images_is_refused(facts):
    with pytest.raises(RunError, match="list of samples cannot be read"):
        manifest.Manifest(facts)


@pytest.mark.parametrize("memory", [{}, {"rows": "AAAA", "points": ""}, {"rows": "", "points": "AAAAAA=="}])
def test_a_damaged_record_of_a_users_samples_is_refused(memory):
    with pytest.raises(RunError, match="list of samples cannot be read"):
        dataset_memory.trained_count(memory)
