"""How the processes of a job find each other, and what is refused before it can hang."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import processes, tiny
from torch import nn
from torch.nn.functional import cross_entropy

import treadle
from treadle._distributed.devices import _agree_on_fresh_prefix
from treadle.errors import SettingError

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "4"}


@pytest.fixture
def set_variables(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


@pytest.mark.parametrize(
    "variables", [SRUN, SRUN | {"SLURM_PROCID": "3"}, {"OMPI_COMM_WORLD_SIZE": "2"}, {"PMI_SIZE": "2"}]
)
def test_tasks_that_would_each_train_alone_are_refused(set_variables, variables):
    set_variables(variables)
    with pytest.raises(SettingError, match=r"torchrun.*TREADLE_INDEPENDENT_TASKS=1"):
        tiny.trainer()


def test_each_task_may_not_start_processes_of_its_own_either(set_variables, refused):
    set_variables(SRUN)
    assert "torchrun" in refused("train", "classify", "digits", "devices=2")


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"SLURM_PTY_PORT": "1234"},
        SRUN | {"SLURM_PROCID": "3", "TREADLE_INDEPENDENT_TASKS": "1"},
        SRUN | {"SLURM_PROCID": "3", "RANK": "0", "WORLD_SIZE": "1"},
    ],
)
def test_one_process_under_slurm_trains(set_variables, variables):
    set_variables(variables)
    assert len(tiny.trainer().fit(tiny.loader(), epochs=1)) == 1


def _as_a_task_of_srun_after_a_restart():
    os.environ.update(SRUN | {"TORCHELASTIC_RESTART_COUNT": os.environ["RANK"]})  # each agent has a count of its own
    return tiny.trainer().evaluate(tiny.loader())["samples"], dist.get_world_size()


@pytest.mark.slow
def test_ranks_join_under_srun_and_whatever_restarts_their_agents_have_counted():
    assert processes.results_on(2, _as_a_task_of_srun_after_a_restart) == [(12, 2)] * 2


def test_each_start_agrees_on_a_new_prefix_in_a_store_that_holds_the_old_ones():
    store = dist.HashStore()
    store.set("treadle/name/2", "of a rank that died while it joined")
    with ThreadPoolExecutor(3) as pool:
        starts = [set(pool.map(lambda rank: _agree_on_fresh_prefix(store, rank, 3), range(3))) for _ in range(4)]
    assert [len(prefixes) for prefixes in starts] == [1] * 4
    assert len(set.union(*starts)) == 4


class PerShardNorm(torch.optim.Optimizer):
    """Divides by the gradient's norm, and takes that of its own shard for it."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            shard = parameter.grad.to_local() if hasattr(parameter.grad, "to_local") else parameter.grad
            parameter -= self.param_groups[0]["lr"] * parameter.grad / shard.norm().item()


OPTIMIZERS = {
    "fused SGD": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True),
    "fused Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, fused=True),
    "RMSprop": lambda model: torch.optim.RMSprop(model.parameters()),
    "Rprop": lambda model: torch.optim.Rprop(model.parameters()),
    "PerShardNorm": lambda model: PerShardNorm(model.parameters()),
}


def _weights_or_refusals():
    outcomes = {}
    for name, make in OPTIMIZERS.items():
        try:
            trainer = tiny.trainer(optimizer=make, parallel="fsdp", run_dir=name)
        except SettingError as error:
            outcomes[name] = str(error)
        else:
            trainer.fit(tiny.loader(), epochs=1)
            outcomes[name] = trainer.model.weight.full_tensor().detach()
    return outcomes


@pytest.mark.slow
def test_an_optimizer_under_fsdp_makes_a_plain_loops_updates_or_is_refused_at_once():
    outcomes = processes.results_on(2, _weights_or_refusals)[0]
    assert "other weights than on whole tensors" in outcomes.pop("PerShardNorm")
    if isinstance(outcomes["Rprop"], str):  # a later torch may shard it
        assert "parallel='ddp'" in outcomes.pop("Rprop")
    for name, weights in outcomes.items():
        model = tiny.linear()
        optimizer = OPTIMIZERS[name](model)
        for inputs, targets in tiny.loader():
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        assert torch.allclose(weights, model.weight, atol=1e-5), name


def _refusal_when_rank_1_skips(skipped):
    def objective(model, batch):
        rows = batch[0]
        for number, block in enumerate(model):
            if (number, os.environ["RANK"]) != (skipped, "1") or not torch.is_grad_enabled():
                rows = block(rows)
        return cross_entropy(rows, batch[1])

    treadle.seed(0)
    model = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
    with pytest.raises(SettingError) as refusal:
        tiny.trainer(model, objective=objective, parallel="fsdp", run_dir=str(skipped)).fit(tiny.loader(), epochs=1)
    return str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("skipped", [1, 2])
def test_fsdp_refuses_a_block_that_only_some_ranks_run(skipped):
    for message in processes.results_on(2, _refusal_when_rank_1_skips, skipped):
        assert f"only some ran '{skipped}'" in message
