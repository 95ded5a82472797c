"""A script for an elastic `torchrun`. It waits for three nodes at step 3, and at step 7 its last node dies."""

import os
import signal
import time
from pathlib import Path

from support import tiny


class Membership(tiny.At):
    def on_step(self, trainer):
        ranks = int(os.environ["WORLD_SIZE"])
        if ranks == 3:
            Path("grown").touch()
        if 3 <= trainer.step < 7 and ranks < 3 and not Path("grown").exists():
            while not trainer._session._signals.received:  # the agent restarts its ranks when a node joins
                time.sleep(0.01)
        if trainer.step == 7 and ranks == 3 and os.environ["NODE_NAME"] == "last":
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, at=None):
    tiny.noisy_run(folder, at=at, samples=34, batch_size=9, invariant=True, micro_batch=3)


if __name__ == "__main__":
    train("run", Membership())
