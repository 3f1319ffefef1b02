"""SGD on the CPU, where the wrappers of `Optimizer.step` cost more than a small model's update."""

from torch.optim.sgd import sgd

from fedq_worker.trainer.pytorch.stepper import Stepper

_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_MOMENTUM = "momentum_buffer"


class SgdStepper(Stepper):
    """Calls the function that torch's SGD calls, on that optimizer's settings and state."""

    def _descend(self) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            moving = [each for each in group["params"] if each.grad is not None]
            with_momentum = moving if group["momentum"] else []
            buffers = [state[each].get(_MOMENTUM) for each in with_momentum]
            settings = {key: group[key] for key in _SETTINGS}
            sgd(moving, [each.grad for each in moving], buffers, foreach=False, **settings)
            for parameter, buffer in zip(with_momentum, buffers, strict=True):
                state[parameter][_MOMENTUM] = buffer
