"""Making a trained model smaller: structured pruning (`treadle.slim`), and distilling it into another network.

`phases` runs pruning from end to end. `tracing` and `channel_groups` find the channels and heads that can be removed,
`channel_importance` scores them, `pruning` removes them, and `refitting` repairs the layers that read them. `student`
starts from another network instead. Both end in `slimmed_run`, which trains with `distillation`.
"""
