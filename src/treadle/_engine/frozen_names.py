"""Which of a module's tensors training is not expected to change, so that a run may store them once."""

from torch import Tensor, nn

from treadle._checkpoint import frozen
from treadle._checkpoint.weights import plain_state_dict
from treadle._step.updater import Updater


def frozen_names(module: nn.Module, updater: Updater, *, of_ema: bool = False) -> set[str]:
    """Return the `state_dict` keys of the parameters that no optimizer updates now.

    Where there are some, large buffers count too, since quantized layers keep their weights in those.

    Args:
        of_ema: leave out what the EMA replaces, as it does for a layer that was trained earlier.
    """
    changing = {id(param) for param in updater.optimizers.parameters if param.requires_grad}
    changing -= {id(param) for param in updater.held_parameters()}
    if all(id(param) in changing for param in module.parameters()):
        return set()
    if of_ema and updater.ema:
        changing |= updater.ema.tensors_by_live_id().keys()
    names = set()
    for name, value in plain_state_dict(module, keep_vars=True).items():
        is_large = isinstance(value, Tensor) and frozen.size_in_bytes(value) >= frozen.OWN_FILE_BYTES
        if id(value) not in changing and (is_large or isinstance(value, nn.Parameter)):
            names.add(name)
    return names
