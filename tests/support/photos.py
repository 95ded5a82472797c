"""Generated image sets, and the command run in this process."""

import signal
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from treadle._cli.main import main

COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 30, 40)}
RGB_FACTS = {"bands": 3, "value_type": "uint8", "ranges": None}
QUICK = ["model=small", "image_size=16", "epochs=2", "batch_size=8"]


def photo(path, colour, seed=0):
    pixels = np.clip(np.random.default_rng(seed).normal(colour, 30, (30, 40, 3)), 0, 255)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return Path(path)


def class_folders(root, count=10, colours=COLOURS, first=0):
    """No two photos are copies, also of those that another `first` gives."""
    return [
        photo(f"{root}/{name}/{n}.jpg", colour, [first + n, *colour])
        for name, colour in colours.items()
        for n in range(count)
    ]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def command(capsys, *arguments):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)}
    capsys.readouterr()
    with patch.object(sys, "argv", ["treadle", *map(str, arguments)]), patch.object(warnings, "formatwarning"):
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code, *capsys.readouterr())
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def command_in_child(*arguments):
    sys.argv = ["treadle", *map(str, arguments)]
    main()
