"""Readers of users' text files and arrays: tables, YAML, labels and coordinates."""
