"""Migration of stored runs: all that Treadle knows of the formats of earlier releases. It needs no torch.

A stored file is brought to today's format in memory, as it is read, so the rest of the code knows only the present.
Where an old run must behave differently, the migration gives it a plain setting or fact that says so.

`metadata.py` migrates `run.json` and `sweep.json`, `checkpoint.py` the tensor files, and `settings.py` the recipes'
settings within both. `data.py` migrates what a checkpoint holds of the data, and `splits.py` lists the samples that a
run held out. `folder.py` recognises the files of a run that has no inventory.
"""

FORMAT = 2
"""The version of the run folder's layout and of every file in it. Release 0.1.0 wrote format 1."""
