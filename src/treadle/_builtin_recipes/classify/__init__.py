"""Image classification, from a folder per class or a CSV of paths and labels."""
