"""Helpers for a recipe that reads arrays: coordinates in a table, and MATLAB and HDF5 files of a limited size."""

from treadle._formats.coordinates import Coordinates, is_marker
from treadle._formats.unpacking import check_unpacked, read_mat

__all__ = ["Coordinates", "check_unpacked", "is_marker", "read_mat"]
