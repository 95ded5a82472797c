"""Random jobs, killed at random steps, compared with the unbroken run and with a plain loop.

`TREADLE_JOBS=3000` draws that many, in place of the few that every run of the tests does.
"""

import os
import signal

import pytest
import torch
from support import plain_loop, processes, random_jobs, tiny

pytestmark = pytest.mark.slow

JOBS = int(os.environ.get("TREADLE_JOBS", "30"))


@pytest.mark.parametrize("seed", range(JOBS))
def test_a_random_job_resumes_exactly_and_matches_a_plain_loop(seed):
    job = random_jobs.Job.from_seed(seed)
    print(job)
    trainer, parts = random_jobs.train(job, "unbroken")
    for step, number, hook in random_jobs.random_kills(seed, trainer.step):
        code = processes.call(random_jobs.train, job, "killed", (step, number, hook))
        assert code in (-signal.SIGKILL, 128 + signal.SIGTERM, 0), (step, number, hook)
    resumed, resumed_parts = random_jobs.train(job, "killed")
    assert tiny.record("killed")["attempts"][0]["status"] in ("killed", "interrupted", "finished")
    assert tiny.result("killed") == tiny.result("unbroken")
    assert tiny.same(resumed.model, trainer.model)
    assert resumed.evaluate(resumed_parts.val) == trainer.evaluate(parts.val)
    if job.has_plain_loop:
        compare_with_a_plain_loop(job, trainer, parts)
    check_the_best_weights(trainer, parts)


def compare_with_a_plain_loop(job, trainer, parts):
    epochs = batches_by_epoch(job, trainer)
    plain = plain_loop.train(job, epochs)
    assert tiny.logged("unbroken", "loss") == pytest.approx(plain.losses, rel=1e-6)
    torch.testing.assert_close(trainer.model.state_dict(), plain.parts.model.state_dict())
    torch.testing.assert_close(parts.objective.temperature, plain.parts.objective.temperature)
    assert trainer.history[-1]["val/loss"] == pytest.approx(plain.val_loss, rel=1e-6)
    if job.ema:
        counts = job.ema ** torch.arange(len(plain.losses), dtype=torch.float64).flip(0)
        with trainer.averaged():
            for name, average in trainer.model.named_parameters():
                steps = torch.stack([weights[name] for weights in plain.weights_by_step])
                torch.testing.assert_close(average, torch.tensordot(counts / counts.sum(), steps, 1), msg=name)


def batches_by_epoch(job, trainer):
    """The indices that the run drew. Unless the sampler repeats samples, each epoch must have each at most once."""
    ends = list({row["epoch"]: row["step"] for row in trainer.history if row["step"]}.values())
    parts = random_jobs.build_parts(job)
    fresh = random_jobs.trainer_for(job, parts, "unused")
    is_random = job.order in random_jobs.RANDOM_ORDERS
    epochs = [
        [fresh.replay(parts.train, step + 1).indices if is_random else None for step in range(start, end)]
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    if is_random:
        for batches in epochs:
            indices = [index for batch in batches for index in batch]
            assert len(indices) == job.samples - (job.samples % job.batch_size if job.drop_last else 0)
            assert job.order == "weighted" or len(set(indices)) == len(indices)
    return epochs


def check_the_best_weights(trainer, parts):
    best = min(row["val/loss"] for row in trainer.history if "val/loss" in row)
    trainer.load("best")
    assert trainer.evaluate(parts.val)["loss"] == best
