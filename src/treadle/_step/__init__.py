"""One training step: the objective, gradient accumulation, the optimizers, the EMA, and DDP or FSDP around them."""
