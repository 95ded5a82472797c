"""What all recipes share: the interface, the common settings, the split, and outputs."""
