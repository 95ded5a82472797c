"""The `treadle` command: arguments in, text out."""
