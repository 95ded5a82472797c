"""Runs in object storage. The engine trains in a local working folder, and this package keeps a store up to date.

Three rules make that safe on any store that lists what was just written, with or without conditional writes:

- Every object is written once, under a key that nobody uses again. So a late write or delete hits nothing in use.
- A run is what its newest index names. An index is written after all that it names.
- Writers are ordered by their claims, and so are their indexes. A writer deletes only after it has written an index
  and has then seen that its claim is still the newest.

To follow a save, read in this order:

- `location.py` checks a URL and gives it a working folder, and `store.py` makes the calls to fsspec.
- `writer.py` opens a run: `lease.py` claims it, and `working_folder.py` brings the folder up to date by `download.py`.
- `uploader.py` is the thread that takes a `snapshot.py` of the folder, which `publisher.py` turns into an `index.py`.

`reading.py` fetches a part of a run for those who only read it, and `cleaning.py` frees the local disk.
Nothing here needs torch.
"""
