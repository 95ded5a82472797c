"""Migration of the facts of a `timeseries` run."""

import base64
import zlib
from collections.abc import Mapping

_UNKNOWN_COVERAGE = 0.5
"""With this, a variable that a handful of subjects all lack is reported as missing."""


def migrate_timeseries_facts(facts: dict[str, object], settings: Mapping[str, object]) -> None:
    """Add the facts that format 1 lacked, in place, with the values that give that format's behaviour."""
    variables = facts.get("variables")
    if not isinstance(variables, dict):
        return
    added = {
        # It read tables by their headings alone, and converted no units.
        "rules": {
            "finds_packed_tables": False,
            "reviews_time_column": False,
            "separates_similar_names": False,
            "refuses_parallel_series": False,
            "joins_through_keys": False,
        },
        "columns": {"subjects": [], "times": []},
        "group": settings.get("group"),
        "times": None,
        "cutoff": settings.get("cutoff"),
        "units": {},
        # It kept any text as a level, also names.
        "levels_are_shared": False,
        "coverage": dict.fromkeys(variables, _UNKNOWN_COVERAGE),
        # It listed only the subjects that it held out, and trained on all others.
        "manifest": {"scales": {}, "entries": base64.b64encode(zlib.compress(b"")).decode(), "unlisted_split": "train"},
        "earlier_manifests": [],
        "left_out": [],
        "clusters": None,
        "training_findings": [],
    }
    for key, value in added.items():
        facts.setdefault(key, value)
