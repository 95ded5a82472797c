"""The built-in recipes. Each is a package that imports only Treadle's public names, so it can be copied and changed.

A package's `settings` module needs no torch, and its `recipe` module has its class.
"""
