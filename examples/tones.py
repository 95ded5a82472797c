"""A user's recipe that classifies sounds by their spectra. Each class is a folder of 16-bit WAV files.

treadle --recipe examples/tones.py train tones sounds --out runs/tones
"""

import wave

import numpy as np
import torch
from torch import nn

from treadle import errors, metrics, recipes


class Sounds(torch.utils.data.Dataset):
    def __init__(self, files, classes):
        self.files = files
        self.classes = classes

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        try:
            with wave.open(str(file)) as sound:
                samples = np.frombuffer(sound.readframes(1024), np.int16)
        except (wave.Error, EOFError):
            raise errors.DataError(f"{file} is no WAV file.") from None
        spectrum = torch.from_numpy(np.log1p(np.abs(np.fft.rfft(samples / 2**15, 1024)))).float()
        return spectrum, self.classes.index(file.parent.name) if self.classes else -1

    def sample_name(self, index):
        return str(self.files[index])


class Tones(recipes.Recipe):
    class Settings(recipes.Settings):
        width: int = recipes.setting(32, "The hidden units.", "fixed", ge=1)
        epochs: int = 5
        monitor: str = "accuracy"

    def read(self, data):
        files = sorted(data.glob("*/*.wav"))
        classes = self.facts.setdefault("classes", sorted({file.parent.name for file in files}))
        return {"train": Sounds(files, classes)}

    def model(self):
        width = self.settings.width
        return nn.Sequential(nn.Linear(513, width), nn.ReLU(), nn.Linear(width, len(self.facts["classes"])))

    def scoring(self):
        return {"loss": nn.CrossEntropyLoss(), "metrics": {"accuracy": metrics.Accuracy()}}

    def unlabelled(self, inputs):
        return Sounds(inputs, None)
