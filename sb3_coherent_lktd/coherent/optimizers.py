"""The optimizer of a coherent layer: its parameter groups, its check for non-finite gradients, and its saved state."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import BaseModel
from torch import nn

from sb3_coherent_lktd.common import checks

State = dict[str, Any]

#: A state dict does not name its optimizer's class, but the presence of these options distinguishes torch's optimizers.
_TELLING_KEYS = {"betas", "alpha", "momentum", "eps"}


def make_optimizer(policy: BaseModel, actor: nn.Module, learning_rate: float) -> th.optim.Optimizer:
    """Build the actor's optimizer. The standard deviations form the last group, so they can have their own learning rate."""
    noise = [actor.log_std, actor.weight_log_std]
    rest = [parameter for parameter in actor.parameters() if not any(parameter is std for std in noise)]
    arguments = {"lr": learning_rate, **policy.optimizer_kwargs}
    groups: list[dict[str, Any]] = [{"params": rest}, {"params": noise}]
    optimizer = policy.optimizer_class(groups, **arguments)
    # Weight decay on their logarithms would pull the standard deviations towards 1.
    if "weight_decay" in optimizer.param_groups[-1]:
        optimizer.param_groups[-1]["weight_decay"] = 0.0
    optimizer.register_load_state_dict_pre_hook(_unwrapped)  # for a stock class that loads a coherent model
    return optimizer


def speed_up(optimizer: th.optim.Optimizer) -> None:
    """Switch to torch's fused or foreach implementation, which takes the same steps faster, unless the user chose one."""
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and group.get("fused") is None and not group.get("differentiable"):
            can_fuse = type(optimizer) in (th.optim.Adam, th.optim.AdamW) and all(map(th.is_floating_point, group["params"]))
            group["fused" if can_fuse else "foreach"] = True
            for parameter in group["params"] if can_fuse else ():
                if "step" in (state := optimizer.state.get(parameter, {})):  # Unfused Adam keeps it on the CPU.
                    state["step"] = state["step"].to(parameter.device)


def check_gradients(optimizer: th.optim.Optimizer, *_: Any) -> None:
    """A hook that raises before a step on a non-finite gradient."""
    gradients = [item.grad for group in optimizer.param_groups for item in group["params"] if item.grad is not None]
    if gradients:  # A frozen actor has none.
        checks.check_finite("loss or gradient", th.stack(th._foreach_norm(gradients)).sum().item())


def portable(state: State, stock_size: int) -> State:
    """Wrap an optimizer's state so that the stock class loads it as a fresh one. The real state is under ``"coherent"``.

    :param stock_size: The number of parameters in the stock class's one group.
    """
    return {"state": {}, "param_groups": [state["param_groups"][0] | {"params": [*range(stock_size)]}], "coherent": state}


def _unwrapped(_: th.optim.Optimizer, state: State) -> State:
    return state.get("coherent", state)


def fitted(saved: State, optimizer: th.optim.Optimizer, module: nn.Module) -> State | None:
    """Convert a saved state to this optimizer's groups. Return ``None`` if it is for other parameters or another class."""
    saved, own = _unwrapped(optimizer, saved), optimizer.state_dict()
    if (saved["param_groups"][0].keys() ^ own["param_groups"][0].keys()) & _TELLING_KEYS:
        return None
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes == [len(group["params"]) for group in own["param_groups"]]:
        return saved
    places = {parameter: place for place, parameter in enumerate(module.parameters())}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if sizes != [len(places)] or not places.keys() >= {*parameters}:
        return None
    # The state comes from a user's optimizer that had all of the module's parameters in one group.
    state = {index: saved["state"][places[each]] for index, each in enumerate(parameters) if places[each] in saved["state"]}
    if any(value.dim() and value.shape != parameters[index].shape for index in state for value in _tensors(state[index])):
        return None
    return {
        "state": state,
        "param_groups": [saved["param_groups"][0] | {"params": each["params"]} for each in own["param_groups"]],
    }


def _tensors(state: State) -> list[th.Tensor]:
    return [value for value in state.values() if isinstance(value, th.Tensor)]
