"""SB3's DQN policies with LKTD as their optimizer. Saved models refer to these classes by module path."""

import functools
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sb3_coherent_lktd.common.calls import WeakCall, hooked
from sb3_coherent_lktd.core.jacobian import Linearized, perceptron_jacobian
from sb3_coherent_lktd.lktd.optimizer import LKTD
from sb3_coherent_lktd.lktd.tracer import WHAT_WORKS, refuse_actor

#: An activation's derivative, from its output
_SLOPES: dict[type, Callable[[Tensor], Tensor]] = {nn.ReLU: th.sign, nn.Tanh: lambda output: 1 - output.square()}


def _are_unaltered(*modules: nn.Module) -> bool:
    """Return whether calling the modules runs no user code. The optimizer's own hooks do nothing without gradients."""
    tables = [_global_forward_hooks, _global_forward_pre_hooks]
    for module in modules:
        if "forward" in vars(module):
            return False
        tables += module._forward_hooks, module._forward_pre_hooks
    return all(isinstance(hook, WeakCall) for table in tables for hook in table.values())


class LKTDQNetwork(QNetwork):
    """DQN's Q-network, with a closed-form Jacobian when it is a ReLU or tanh MLP on a parameter-free features extractor."""

    def linearize(self, observations: PyTorchObs) -> Linearized | None:
        modules: list[Any] = [*self.q_net.children()]
        layers, activations, inputs = modules[::2], modules[1::2], []
        is_perceptron = {*map(type, layers)} == {nn.Linear} and {*map(type, activations)} <= {*_SLOPES}
        if not is_perceptron or [*self.features_extractor.parameters()]:
            return None
        with th.no_grad():
            if type(self) is LKTDQNetwork and _are_unaltered(self, self.q_net, *modules):
                values = self.extract_features(observations, self.features_extractor)
                for module in modules:
                    if type(module) is nn.Linear:
                        inputs.append(values)
                    values = module.forward(values)
            else:
                with hooked(layers, lambda layer, args, output: inputs.append(args[0])):
                    values = self(observations)
        if not (len(inputs) == len(layers) > len(activations) and all(item.shape[:-1] == values.shape[:1] for item in inputs)):
            return None
        slopes = [_SLOPES[type(activation)](output) for activation, output in zip(activations, inputs[1:], strict=True)]
        return values, functools.partial(perceptron_jacobian, [(layer.weight, layer.bias) for layer in layers], inputs, slopes)


class LKTDPolicy(DQNPolicy):
    """DQN's ``MlpPolicy`` with :class:`LKTD` in place of Adam. ``optimizer_kwargs`` holds LKTD's arguments."""

    def __init__(self, *args: Any, optimizer_class: type[th.optim.Optimizer] = LKTD, **kwargs: Any) -> None:
        refuse_actor("an actor", "use_sde" in kwargs, args[1] if len(args) > 1 else kwargs["action_space"])
        super().__init__(*args, optimizer_class=optimizer_class, **kwargs)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        if name == "quantile_net":  # This is the first attribute that QR-DQN reads from its policy.
            raise ValueError(f"LKTD cannot train QRDQN's quantiles. {WHAT_WORKS}")
        return super().__getattr__(name)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        if isinstance(self.optimizer, LKTD):
            self.optimizer.follow(self.q_net)

    def set_training_mode(self, mode: bool) -> None:
        if not mode == self.training == self.q_net.training:  # SB3 calls this at every step, and torch visits every module.
            super().set_training_mode(mode)

    def make_q_net(self) -> QNetwork:
        # If another base of the user's class overrides `make_q_net`, use that override.
        if super().make_q_net != DQNPolicy.make_q_net.__get__(self):
            return super().make_q_net()
        return LKTDQNetwork(**self._update_features_extractor(self.net_args)).to(self.device)


class LKTDCnnPolicy(LKTDPolicy, CnnPolicy):
    """DQN's ``CnnPolicy`` with :class:`LKTD` in place of Adam."""


class LKTDMultiInputPolicy(LKTDPolicy, MultiInputPolicy):
    """DQN's ``MultiInputPolicy`` with :class:`LKTD` in place of Adam."""
