"""The objects that scripts keep their settings in, and that Hydra builds from them.

`omega` reads and writes OmegaConf's containers, `settings` turns any config into plain values, and `partials` builds
optimizers and schedulers from a `functools.partial`.
"""
