"""Where the tests find the repository's files and the shared data sets."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
STORED = TESTS / "stored"
REPOSITORY = TESTS.parent
BENCHMARKS = REPOSITORY / "benchmarks"
EXAMPLES = REPOSITORY / "examples"
SHARED_DATA = REPOSITORY.parent / "shared" / "data"
