"""Structured channel pruning (`treadle.slim`): making a trained model narrower by removing whole channels.

`phases` runs it from end to end. `tracing` and `channel_groups` find the channels that can be removed,
`channel_importance` scores them, `pruning` removes them, `refitting` repairs the layers that read them, and
`distillation` is the knowledge distillation that the fine-tuning uses.
"""
