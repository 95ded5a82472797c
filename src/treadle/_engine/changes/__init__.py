"""Tracking what training changes beside the weights, such as flags and attributes, so that checkpoints hold it.

`run_changes` gathers it all. `scopes` finds the user's variables, `variables` saves and restores those that the run has
changed, `model_structure` follows the model's layers and shapes, and `param_groups` the optimizers' parameter groups.
`variables` compares `variable_records`, and has `variable_restorer` write values back.
"""
