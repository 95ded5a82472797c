"""The `treadle` command line: it parses the arguments, and calls `_commands`.

Each command imports what it needs within its function. `--help` is then quick, and a mistake is refused before torch
is loaded.
"""
