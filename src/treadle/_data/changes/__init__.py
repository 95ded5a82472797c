"""Tracking what training changes in datasets and samplers, so that workers and checkpoints get those changes.

`slots` lists the values that a dataset refers to, `signatures` hashes one value, and `snapshot` records them all.
`tracker` compares snapshots, and asks `attribute_usage` whether a change matters to loading. `saved_changes` is the
form in which a checkpoint holds the differences.
"""
