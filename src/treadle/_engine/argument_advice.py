"""What to write here for the arguments of Lightning's Trainer, Hugging Face's `TrainingArguments` and Keras's `fit`."""

_ADVICE_AND_NAMES = {
    # Treadle's own, in the wrong place
    "It goes to fit, not to the Trainer.": (
        "validate_every validate_first extend accept_changes from_checkpoint check_validation"
    ),
    "It goes to the Trainer, not to fit.": (
        "optimizer loss objective metrics callbacks schedule monitor seed run_dir checkpoint_every micro_batch clip "
        "ema precision device compile settings info quiet"
    ),
    # The data
    "Pass the loaders by position, as in fit(train, val, epochs=10). The model goes to the Trainer.": (
        "model train_dataloaders train_dataloader train_loader train_dataset x y"
    ),
    "Use fit(train, val=loader), or val={'day': loader, 'night': other} for several.": (
        "val_dataloaders val_dataloader val_loader val_data eval_dataset validation_data"
    ),
    "Call its setup('fit'), then fit(module.train_dataloader(), module.val_dataloader(), epochs=10).": "datamodule",
    "Call treadle.seed(0), split the data set with torch's random_split, and give fit a loader of each part.": (
        "validation_split"
    ),
    "Set it on the DataLoader. Its batch size is that of one whole update, over all processes.": (
        "batch_size validation_batch_size per_device_train_batch_size per_device_eval_batch_size"
    ),
    "Set it on the DataLoader.": (
        "shuffle workers num_workers use_multiprocessing data_collator dataloader_num_workers dataloader_drop_last "
        "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor"
    ),
    "Leave it out. Treadle splits each batch over the processes, and needs no DistributedSampler.": (
        "use_distributed_sampler replace_sampler_ddp"
    ),
    "Give the data set a set_epoch(epoch) method, or call fit again with another loader and more epochs.": (
        "reload_dataloaders_every_n_epochs"
    ),
    "Leave it out. The objective gets each batch as the loader makes it.": "remove_unused_columns label_names",
    # The length
    "The length goes to fit, as epochs= or steps=.": "epochs max_epochs num_epochs num_train_epochs steps max_steps",
    "A run goes to its length unless a callback stops it. Raise EarlyStop's patience, or call trainer.stop() in a "
    "callback of your own once trainer.epoch is high enough.": "min_epochs min_steps",
    "Use fit(max_time='2h'). It saves and returns when the time is up, and the same script goes on.": "max_time",
    "Use fit(steps_per_epoch=N). An epoch ends after N steps, and the next goes on in the data.": (
        "limit_train_batches steps_per_epoch"
    ),
    "Use fit(validation_steps=N). To skip validation, give fit no validation loader.": (
        "limit_val_batches validation_steps"
    ),
    "Give evaluate or predict a loader of a Subset.": "limit_test_batches limit_predict_batches",
    # Trying things
    "Call trainer.dry_run(train, val). It tries a few steps of everything, and leaves no file.": "fast_dev_run",
    "Call trainer.overfit(train). It trains on one batch.": "overfit_batches",
    "Validation is tried before the first step, unless fit(check_validation=False).": "num_sanity_val_steps",
    "Call trainer.summary(train).": "enable_model_summary weights_summary",
    "Call trainer.find_rate(train).": "auto_lr_find",
    "Use Trainer(callbacks=[treadle.callbacks.Profile()]).": "profiler",
    "A loss that is not finite stops the run, and its samples and layer are named. To go past such steps, use "
    "Trainer(skip_nonfinite=N).": "detect_anomaly terminate_on_nan",
    # Validation
    "Use fit(validate_every=500) for steps, or validate_every='2epochs'. The default is every epoch.": (
        "val_check_interval check_val_every_n_epoch eval_strategy evaluation_strategy eval_steps validation_freq"
    ),
    "Use fit(validate_first=True).": "eval_on_start",
    "Use Trainer(metrics={'name': function}). The function gets all the outputs and all the targets.": (
        "compute_metrics"
    ),
    "Use Trainer(monitor='val/accuracy').": "metric_for_best_model",
    "Metrics know their direction. For another value: monitor={'val/psnr': 'max'}.": "mode greater_is_better",
    "Call trainer.load('best') after fit.": "load_best_model_at_end restore_best_weights",
    "Leave it out. Evaluation runs under torch.no_grad().": "inference_mode",
    "Call the ones that you want: trainer.fit, trainer.evaluate and trainer.predict.": "do_train do_eval do_predict",
    # The update
    "Give the DataLoader the whole update's batch size, and the Trainer micro_batch=, the samples in one pass.": (
        "accumulate_grad_batches gradient_accumulation_steps"
    ),
    "Use Trainer(halve_on_oom=True). It halves the micro-batch, and keeps the update's batch size.": (
        "auto_find_batch_size auto_scale_batch_size"
    ),
    "Use Trainer(clip=1.0), the largest norm of the whole gradient.": (
        "gradient_clip_val max_grad_norm clipnorm global_clipnorm"
    ),
    "Trainer(clip=) clips by the norm. To clip by value, call clip_grad_value_ in a callback's on_gradients.": (
        "gradient_clip_algorithm clipvalue"
    ),
    "Set it on the optimizer, as in Trainer(model, torch.optim.AdamW(model.parameters(), lr=1e-3)).": (
        "lr learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon optim"
    ),
    "Use Trainer(model, optimizer, schedule=). Several optimizers go in a dict, and their schedules in a dict with the "
    "same names.": "optimizers",
    "Use Trainer(schedule=), with one of treadle.schedules, such as cosine() or warmup_stable_decay, or with a torch "
    "scheduler in per_step or per_epoch.": "scheduler lr_scheduler lr_scheduler_type",
    "Use Trainer(schedule=treadle.schedules.warmup(steps=500)), or warmup(share=0.1). A list adds a decay.": (
        "warmup_steps warmup_ratio"
    ),
    "Use Trainer(loss=).": "criterion loss_fn compute_loss_func",
    "Set it on the loss, as in Trainer(loss=nn.CrossEntropyLoss(weight, label_smoothing=0.1)).": (
        "class_weight label_smoothing_factor"
    ),
    "Put the weights in the batch, and use them in Trainer(objective=).": "sample_weight",
    "Turn it on in the model, as with model.gradient_checkpointing_enable().": "gradient_checkpointing",
    # The hardware
    "Use Trainer(device='cuda'), 'cpu' or 'mps'. By default it is the best one here.": "accelerator use_cpu no_cuda",
    "Start the script with torchrun, and it uses every process. For one GPU of several, use device='cuda:1'.": (
        "devices gpus num_nodes local_rank"
    ),
    "Start the script with torchrun. It uses DDP, or shards the model with Trainer(parallel='fsdp').": (
        "strategy fsdp deepspeed ddp_find_unused_parameters"
    ),
    "Use Trainer(precision='bf16'), 'fp16' or 'tf32'.": "bf16 fp16 tf32 amp mixed_precision",
    "Use Trainer(compile=True).": "torch_compile jit_compile",
    "Runs are deterministic by default. Trainer(deterministic=False) uses the fastest kernels.": (
        "benchmark full_determinism"
    ),
    "Use Trainer(seed=). It decides the order of the samples too.": "data_seed",
    "There are no plugins. See the Trainer's precision=, parallel= and callbacks=. SLURM needs none.": "plugins",
    # Checkpoints
    "Name the folder with Trainer(run_dir=), and the same script resumes.": (
        "default_root_dir output_dir logging_dir run_name resume initial_epoch"
    ),
    "To resume, give the Trainer the same run_dir=. To start a new run from another's checkpoint, use "
    "fit(from_checkpoint=PATH).": "ckpt_path resume_from_checkpoint",
    "Checkpoints hold no pickle, so they are safe to read. For the weights alone, call trainer.load(PATH).": (
        "weights_only"
    ),
    "A run is never overwritten. Give the Trainer another run_dir=.": "overwrite_output_dir",
    "Use Trainer(checkpoint_every=200), '2epochs' or '5min'. None writes no checkpoints.": (
        "enable_checkpointing save_strategy save_steps"
    ),
    "Old checkpoints are removed. To keep some, use Trainer(pin_every=) or trainer.save(pin=True), and for weights "
    "alone treadle.callbacks.KeepWeights.": "save_total_limit save_top_k",
    "Treadle uploads no model. After fit, call trainer.load('best') and upload the model yourself.": (
        "model_registry push_to_hub hub_model_id"
    ),
    # Logs
    "Every run writes CSV and TensorBoard logs. For a tracker, add treadle.callbacks.WandB or MLflow to callbacks=.": (
        "logger report_to"
    ),
    "Every step is logged. trainer.log(name, value) adds a value of your own.": (
        "log_every_n_steps logging_steps logging_strategy"
    ),
    "Use Trainer(settings=), which takes a dict or your config object.": "enable_autolog_hparams hparams",
    "Use Trainer(quiet=True) to print nothing.": "enable_progress_bar disable_tqdm verbose",
    "For the least overhead use Trainer(quiet=True, checkpoint_every=None, monitor=False, train_metrics=False).": (
        "barebones"
    ),
    "Give each setting to the Trainer, to fit, to the optimizer or to the DataLoader.": "args",
    "Tokenize in the data set, or in the DataLoader's collate_fn.": "tokenizer processing_class",
}

ADVICE_FOR_ARGUMENT = {name: advice for advice, names in _ADVICE_AND_NAMES.items() for name in names.split()}
"""Each text names the place of what it advises, so that it serves for the Trainer and for `fit`."""

PRECISION_FOR = {
    **dict.fromkeys(("16", "16-mixed", "float16", "mixed_float16", "torch.float16"), "fp16"),
    **dict.fromkeys(("bf16-mixed", "bfloat16", "mixed_bfloat16", "torch.bfloat16"), "bf16"),
    **dict.fromkeys(("32", "32-true", "float32", "torch.float32", "no", "None"), "fp32"),
}
"""Treadle's name for the precisions of other trainers, by their `str`."""

WEIGHT_DTYPE_FOR = {"16-true": "float16", "bf16-true": "bfloat16", "64": "float64", "64-true": "float64"}
"""Lightning's precisions that convert the weights."""
