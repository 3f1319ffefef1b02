"""The training step with a LightningModule's own optimizer and scheduler."""

import warnings

import torch

from fedq_common.data.batches import steps_per_epoch
from fedq_common.training.lightning import LightningStep, configured
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule


class LightningStepper(Stepper):
    """Nothing is kept of a scheduler: it is made anew and stepped up to the client's place."""

    def __init__(self, replica: Replica, rule: StepRule, step: LightningStep) -> None:
        self._step, self._progress = step, step.progress
        super().__init__(replica, rule, fused=False)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        """It stands in until a client begins, since the module may ask how long training is."""
        return torch.optim.SGD(self.replica.parameters.values())

    def _reset_optimizer(self) -> None:
        work = self._pacing.assignment
        assert work
        self._per_epoch = steps_per_epoch(work.shard.rows, work.batch_size)
        self._batch, self._steps_before = work.first_step, work.optimizer_steps_done
        in_all = self._progress.steps_in_all = max(1, work.optimizer_steps_in_all)
        per_round = -(-work.steps // self.rule.options.accumulate)
        self._progress.epochs_in_all = -(-in_all * work.steps // (per_round * self._per_epoch))
        self._note_progress()
        self._configured, self._scheduled = configured(self.replica.model, self._step), 0
        self._optimizer = self._configured.optimizer

    def _note_progress(self) -> None:
        progress = self._progress
        progress.current_epoch, progress.batch_index = divmod(self._batch, self._per_epoch)
        progress.global_step = self._steps_before + self._optimizer_steps

    def _before_batch(self) -> None:
        self._note_progress()
        self._batch += 1
        _, scheduler, is_by_step, frequency = self._configured
        due = (
            self._progress.global_step if is_by_step else self._progress.current_epoch
        ) // frequency
        while scheduler and self._scheduled < due:
            with warnings.catch_warnings(action="ignore"):  # That no optimizer step came first.
                scheduler.step()
            self._scheduled += 1

    def _zero_gradients(self) -> None:
        self.replica.model.zero_grad()  # Its optimizer may leave some parameters out.
