"""One training step, from the forward pass to the EMA. Start reading at `updater.py`.

| to find                                        | read                                         |
|------------------------------------------------|----------------------------------------------|
| the order of one update                        | `updater.py`, `custom_update.py`             |
| the forward pass and the loss                  | `objective.py`, `result.py`                  |
| gradient accumulation over micro-batches       | `gradient_accumulation.py`                   |
| gradient clipping                              | `gradient_clipping.py`                       |
| mixed precision (AMP, autocast, loss scaling)  | `mixed_precision.py`                         |
| optimizer state                                | `optimizers.py`                              |
| the exponential moving average (EMA)           | `ema.py`                                     |
| DDP (DistributedDataParallel)                  | `strategy.py`                                |
| FSDP sharding                                  | `fsdp.py`, and the other `fsdp_*.py`         |
| models built on the meta device                | `meta_*.py`                               |
"""
