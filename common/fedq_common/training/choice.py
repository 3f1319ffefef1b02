"""The objectives that a blueprint asks for: to train, to score and to predict by."""

from typing import NamedTuple

from fedq_common import code
from fedq_common.training.lightning import LightningStep
from fedq_common.training.losses import Objective, objective
from fedq_common.training.own_steps import OwnEvaluation, OwnLoop, OwnStep
from fedq_protos.model_spec import LIGHTNING, ModelSpec, OwnCode
from fedq_protos.names import Code


class Objectives(NamedTuple):
    training: Objective
    scoring: Objective
    # The job's loss, which calls the model as a prediction does.
    plain: Objective


def objectives_of(blueprint: ModelSpec) -> Objectives:
    loss = objective(blueprint.loss, blueprint.output, blueprint.loss_options)
    if not (own := blueprint.own):
        return Objectives(loss, loss, loss)
    training = _training(own, blueprint) or loss
    scoring = training if own.evaluate == "step" else loss
    if own.evaluate == LIGHTNING:
        predicts = bool(blueprint.metrics)
        scoring = LightningStep("validation", own, blueprint.output, predicts=predicts)
    elif isinstance(named := own.evaluate, Code):
        on_outputs = (
            objective(blueprint.loss, None, blueprint.loss_options) if own.has_loss else None
        )
        scoring = OwnEvaluation(
            code.load(named), named.name, own, on_outputs, blueprint.casting.ignore_index
        )
    return Objectives(training, scoring, loss)


def _training(own: OwnCode, blueprint: ModelSpec) -> Objective | None:
    if own.fit:
        return OwnLoop(code.load(own.fit), own.fit.name, own)
    if isinstance(own.step, Code):
        return OwnStep(code.load(own.step), own.step.name, own)
    return LightningStep("train", own, blueprint.output) if own.step else None
