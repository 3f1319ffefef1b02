"""The user's model on a device, reused from one client to the next with nothing carried over."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import structlog
import torch
from torch import Tensor, nn

from fedq_common.code import Unavailable
from fedq_common.data.columns import input_columns, rows_in
from fedq_common.errors import InvalidInput
from fedq_common.models import Parts, converted, parts_of, seed_globals, tolerating_one_value
from fedq_common.snapshots import Snapshot
from fedq_common.tensors import Spec, Tensors, mismatches
from fedq_common.training.choice import Objectives
from fedq_common.training.context import Context
from fedq_common.training.losses import Objective
from fedq_common.training.own_steps import OwnObjective
from fedq_common.training.precision import autocasting, lay_out_input, lay_out_model
from fedq_protos.model_spec import Arithmetic, CallStyle
from fedq_worker.trainer.pytorch.devices import seed_device
from fedq_worker.trainer.pytorch.frozen import FrozenWeights, copy_tensors

_PLAIN = Arithmetic()


class Replica:
    """Owns one copy of the model and the loss. `load` makes it as if it had never been used."""

    # For remarks on how the model runs. A rehearsal keeps them to itself.
    log = structlog.get_logger()

    def __init__(
        self,
        model: nn.Module,
        objectives: Objectives | Objective,
        device: torch.device,
        call: CallStyle = "positional",
        arithmetic: Arithmetic = _PLAIN,
        parts: Callable[[nn.Module], Parts] = parts_of,
    ) -> None:
        self.call = call
        self.arithmetic = arithmetic
        self.model = lay_out_model(arithmetic, converted(model, device))
        if isinstance(objectives, Objective):
            objectives = Objectives(objectives, objectives, objectives)
        self.objective, self.scoring, self.plain = objectives
        for each in set(objectives):
            each.move_to(device)
        self.device = device
        self._parts = parts(self.model)
        self.parameters, self.frozen = self._parts.parameters, self._parts.frozen
        # Whatever a step may read or change is reached from these.
        self.holders: dict[str, object] = {"": self.model} | self.objective.held()
        # Ways in which it has run besides full training batches, each of which may change it.
        self.other_uses: set[str] = set()
        # Walking the tree of modules for each client would cost more than launching its steps.
        self._modules = list(self.model.modules())
        self._buffer_homes = _homes(self.model, self._parts.buffers)
        self._has_plain_modes = all(map(_has_plain_mode, self._modules))
        self._frozen_weights = FrozenWeights({}, {})
        self._as_built = self.snapshot()

    @property
    def nbytes(self) -> int:
        """With room for gradients and two optimizer moments."""
        fixed = [*self._parts.frozen.values(), *self._parts.buffers.values()]
        return sum(t.nbytes for t in fixed) + 4 * sum(t.nbytes for t in self.parameters.values())

    def live_buffers(self) -> Tensors:
        # Looked up afresh, since a forward pass may assign a new tensor to a buffer.
        if self._buffer_homes is not None:
            return {name: home[key] for name, home, key in self._buffer_homes}
        live = self.model.state_dict(keep_vars=True)
        return {name: live[name] for name in self._parts.buffers}

    def tensors(self) -> Tensors:
        """All that a client may change."""
        return self.parameters | {name: t.detach() for name, t in self.live_buffers().items()}

    def snapshot(self) -> Snapshot:
        """Of all but the values in the state dict."""
        return Snapshot(self.holders, without_values=self.model.state_dict(keep_vars=True).values())

    def shares_tensors_with(self, other: "Replica") -> bool:
        ours, theirs = ({t.data_ptr() for t in its.tensors().values()} for its in (self, other))
        return bool(ours & theirs - {0})

    def enter_train_mode(self) -> None:
        if not self._has_plain_modes:
            self.model.train()
            return
        for module in self._modules:
            vars(module)["training"] = True

    def enter_eval_mode(self) -> None:
        self.model.eval()
        self.other_uses.add("inference")

    def load_frozen(self, tensors: Tensors) -> None:
        _require_alike(tensors, self._parts.frozen)
        self._frozen_weights = FrozenWeights(self._parts.frozen, tensors)

    def check(self, weights: Tensors) -> None:
        """Whether `load` can take these."""
        _require_alike(weights, self.tensors())

    def require_nothing_lost(self, culprit: str) -> None:
        """What is uploaded is read from the trainable tensors that the model was built with."""
        for name in self._frozen_weights.written():
            raise InvalidInput(
                f"{culprit} has changed the frozen {name}, which it did not when the job was "
                "rehearsed, so that would be lost; make it trainable, or a buffer, from the start"
            )
        live = set(self.model.parameters())
        for name in (k for k, each in self.parameters.items() if k and each not in live):
            raise InvalidInput(
                f"{culprit} has replaced the model's parameter {name}, so its training would be "
                "lost; change the parameters in place, as load_state_dict does"
            )

    def forget_unsaved(self) -> None:
        """Put back all that is not in the state dict."""
        self._as_built.restore()

    def load(self, weights: Tensors) -> None:
        """Make this the model as the factory built it, but for these parameters and buffers."""
        self.forget_unsaved()
        self._frozen_weights.restore()
        copy_tensors(weights, into=self.tensors())

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        seed_device(self.device, seed)

    def autocasting(self) -> AbstractContextManager[Any]:
        return autocasting(self.arithmetic, self.device)

    def laid_out(self, batch: Tensors) -> Tensors:
        if not self.arithmetic.channels_last:
            return batch
        return batch | {k: lay_out_input(self.arithmetic, batch[k]) for k in input_columns(batch)}

    def output(self, batch: Tensors, objective: Objective | None = None) -> Any:
        """Call it while `autocasting`."""
        return (objective or self.objective).output(self.model, self.laid_out(batch), self.call)

    def loss_and_numbers(self, batch: Tensors, *, may_read: bool = False) -> tuple[Tensor, Tensors]:
        """`may_read` if looking at a tensor's value is allowed, and waits for no device."""
        loss = self.objective.quick_loss if may_read else self.objective.loss
        is_alone = rows_in(batch) == 1
        with tolerating_one_value(self.model) if is_alone else nullcontext(), self.autocasting():
            output = self.output(batch)
            return loss(output, batch), self.objective.numbers(output)

    def loss(self, batch: Tensors) -> Tensor:
        return self.loss_and_numbers(batch)[0]

    def set_context(
        self, first: Tensors, *, round: int, client: str | None, lr: float, state: Tensors | None
    ) -> Context | None:
        """For the user's own code, if there is any. `first` is what this was loaded with."""
        own = [each for each in (self.objective, self.scoring) if isinstance(each, OwnObjective)]
        if not own:
            return None

        def start() -> Tensors:
            known = self._parts.frozen | first
            aliases = self._parts.aliases
            whole = self.model.state_dict().items()
            return {k: known.get(aliases.get(k, k), v).detach().clone() for k, v in whole}

        context = Context(
            round=round,
            client=client,
            device=self.device,
            lr=lr,
            args=own[0].args,
            start=start,
            state=state,
        )
        for each in own:
            each.context = context
        return context


def _has_plain_mode(module: nn.Module) -> bool:
    """Whether `train` only sets the flag. A model may override it, to freeze a layer, say."""
    own = vars(module)
    return type(module).train is nn.Module.train and "train" not in own and "training" in own


def _homes(model: nn.Module, buffers: Tensors) -> list[tuple[str, Any, str]] | None:
    """Where each is kept. None if a hook gives the state dict other names or values."""
    modules, homes = dict(model.named_modules()), []
    for name, buffer in buffers.items():
        path, _, key = name.rpartition(".")
        kind = "_parameters" if isinstance(buffer, nn.Parameter) else "_buffers"
        home = getattr(modules.get(path), kind, None)
        if not isinstance(home, dict) or home.get(key) is not buffer:
            return None
        homes.append((name, home, key))
    return homes


def _require_alike(sent: Tensors, built: Tensors) -> None:
    specs = ({name: Spec.of(t) for name, t in each.items()} for each in (sent, built))
    for problem in mismatches(*specs).values():
        raise Unavailable(f"the factory builds another model on this worker: {problem}")
