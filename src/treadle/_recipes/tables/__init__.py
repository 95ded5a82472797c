"""Tables with a header, and their columns of splits and groups."""
