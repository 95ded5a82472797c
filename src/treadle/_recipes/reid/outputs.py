"""The files that `treadle predict` writes for `reid`."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import treadle
from treadle._recipes.destinations import require_folder
from treadle._recipes.job import MakeLoader
from treadle._recipes.pictures import spread
from treadle._recipes.reid import matches, ranking
from treadle._recipes.reid.job import Reid
from treadle._recipes.reid.listing import GALLERY, QUERY, Sighting
from treadle._recipes.reid.network import Objective
from treadle._recipes.samples import images_to_predict
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import save_picture


def predict(job: Reid, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    require_folder(out)
    roles: dict[Path, Sighting] = {}
    for role, sources in ((QUERY, inputs), (GALLERY, [job.settings.gallery] if job.settings.gallery else inputs)):
        for file in (file for source in sources for file in images_to_predict(source, out / "matches.jpg")):
            own = roles.setdefault(file.resolve(), Sighting(str(file), file, role=role))
            roles[file.resolve()] = replace(own, role=own.role | role)
    images = job.dataset(job.usable(list(roles.values())), augment=False)
    embeddings = trainer.predict(loader(images), Objective(job.settings).embed)
    if not trainer.is_main:
        return
    queries, gallery = ([n for n, own in enumerate(images.samples) if own.role & role] for role in (QUERY, GALLERY))
    rows = ranking.closeness(embeddings[queries], embeddings[gallery], rerank=job.settings.rerank)
    found, name = matches.best_matches(images, queries, gallery, rows, job.settings.matches), images.sample_name
    table = [
        (name(own.query), rank, name(place), round(closeness, 6))
        for own in found
        for rank, (place, closeness) in enumerate(zip(own.places, own.closeness, strict=True), 1)
    ]
    np.save(array := io.BytesIO(), embeddings.numpy())
    write_file(out / "embeddings.npy", array.getvalue())
    write_file(out / "embeddings.csv", csv_lines([("row", "file"), *enumerate(map(name, range(len(images))))]))
    write_file(out / "matches.csv", csv_lines([("query", "rank", "match", "similarity"), *table]))
    if found:
        save_picture(matches.picture(images, [found[n] for n in spread(len(found), 12)]), out / "matches.jpg")
    job.say(
        f"{len(images):,} embedding(s) and the matches of {len(found):,} are in {out}, with pictures in matches.jpg"
    )
