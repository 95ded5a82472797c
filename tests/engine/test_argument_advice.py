"""The arguments of other trainers are answered with what to write here."""

import pytest
import torch
from support import tiny

import treadle
from treadle._engine.argument_advice import ADVICE_FOR_ARGUMENT
from treadle.errors import SettingError

LIGHTNING_TRAINER = """
    accelerator strategy devices num_nodes logger fast_dev_run max_epochs min_epochs max_steps min_steps max_time
    limit_train_batches limit_val_batches limit_test_batches limit_predict_batches overfit_batches val_check_interval
    check_val_every_n_epoch num_sanity_val_steps log_every_n_steps enable_checkpointing enable_progress_bar
    enable_model_summary accumulate_grad_batches gradient_clip_val gradient_clip_algorithm benchmark inference_mode
    use_distributed_sampler profiler detect_anomaly barebones plugins reload_dataloaders_every_n_epochs
    default_root_dir enable_autolog_hparams model_registry
"""


def test_all_of_lightnings_arguments_get_advice_in_one_error():
    names = LIGHTNING_TRAINER.split()
    with pytest.raises(SettingError) as refusal:
        treadle.Trainer(**dict.fromkeys(names))
    expected = [f"The Trainer has no argument {name!r}. {ADVICE_FOR_ARGUMENT[name]}" for name in names]
    assert str(refusal.value).splitlines() == expected


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"fast_dev_run": True}, r"trainer\.dry_run"),
        ({"limit_train_batches": 10}, r"fit\(steps_per_epoch=N\)"),
        ({"max_time": "00:12:00:00"}, r"fit\(max_time="),
        ({"save_steps": 500}, "checkpoint_every="),
        ({"validate_every": 5}, "goes to fit"),
        ({"precision": "16-mixed"}, "'fp16' here"),
        ({"precision": torch.bfloat16}, "'bf16' here"),
        ({"precision": 32}, "'fp32' here"),
        ({"precision": "bf16-true"}, r"model\.to\(torch\.bfloat16\)"),
    ],
)
def test_advice_for_the_trainer(options, advice):
    with pytest.raises(SettingError, match=advice):
        tiny.trainer(**options)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"ckpt_path": "last"}, r"same run_dir=.*from_checkpoint="),
        ({"val_dataloaders": []}, "val="),
        ({"validation_data": []}, "val="),
        ({"batch_size": 32}, "on the DataLoader"),
        ({"callbacks": []}, "goes to the Trainer"),
        ({"validate_evry": 1}, "Did you mean 'validate_every'"),
    ],
)
def test_advice_for_fit(options, advice):
    with pytest.raises(SettingError, match=f"fit has no argument .*{advice}"):
        tiny.trainer().fit(tiny.loader(), epochs=1, **options)


def test_advice_for_the_data_of_fit():
    trainer = tiny.trainer(tiny.network())
    with pytest.raises(SettingError, match="model goes to the Trainer"):
        trainer.fit(trainer.model, tiny.loader(), tiny.loader())
    with pytest.raises(SettingError, match="loaders by position"):
        trainer.fit(train_dataloaders=tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match=r"train_dataloader\(\)"):
        trainer.fit(datamodule=object())
    assert len(trainer.fit(train=tiny.loader(), epochs=1)) == 1
