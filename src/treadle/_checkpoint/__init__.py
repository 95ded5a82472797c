"""Checkpoint writing and reading. Checkpoints are atomic, hashed, free of pickle, and saved in the background.

To follow how a checkpoint is written, read in this order:

- `async_writer.py` has `copying.py` copy the state, and hands the copy to a thread.
- `store.py` writes the checkpoint's folder atomically, finds the newest one for a resume, and deletes old ones.
- `manifest.py` and `tensorfile.py` are the formats of the files in that folder.
- `weights_folder.py` and `frozen_folder.py` hold the files that checkpoints share: labelled weights and frozen tensors.
- `frozen.py` chooses which tensors are stored once, and notices when one has changed.

Under FSDP each rank writes its own shards. `shards.py` says which rows those are, `shard_commit.py` has the ranks
agree on a save, and `shard_files.py` carries their files. `hashing.py` shares out the check of the hashes, and
`stored_tensor.py` reads a rank's rows from files that any number of ranks have written.

`pins.py` keeps a checkpoint from being deleted, and `paths.py` tells a run from a checkpoint.

To load weights, `sources.py` finds them by a label or a path, and `weights.py` and `widths.py` put them into a model.
"""
