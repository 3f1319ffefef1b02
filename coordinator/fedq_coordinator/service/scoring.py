"""How a test scores a trained model: by the caller's loss and metrics, or the one that it names."""

from typing import NamedTuple

from fedq_common.data.casting import CLASS_AXES
from fedq_common.errors import InvalidInput
from fedq_common.metrics import BUILT_IN
from fedq_coordinator.state.plan import Plan
from fedq_protos.losses import LOSSES, Loss
from fedq_protos.metrics import EvaluateSettings, MetricSettings
from fedq_protos.model_spec import LossOptions, MetricSpec, ModelSpec
from fedq_protos.service import StartInference
from fedq_protos.settings import unknown

_CALLERS_FIELDS = ("loss", "output", "metrics", "gives_probabilities", "own")


class Scoring(NamedTuple):
    blueprint: ModelSpec
    has_accuracy: bool
    # The job's keys that say the same, so that a worker which lacks an ability refuses.
    loss: Loss
    evaluate: EvaluateSettings


def history_key(loss: Loss, metric: str | None) -> str:
    is_loss = metric in (None, loss.name) or (metric in LOSSES and metric not in BUILT_IN)
    return "test_loss" if is_loss else f"test_{metric}"


def scoring_of(trained: ModelSpec, callers: Plan, call: StartInference) -> Scoring:
    evaluate = callers.job.evaluate.model_copy(update={"batch_size": None})
    usual = Scoring(
        _as_asked(trained, callers), callers.has_accuracy, callers.job.train.loss, evaluate
    )
    scoring = _for_metric(usual, call.metric)
    if not (call.metric_epsilon or call.metric_epsilon_per_batch):
        return scoring
    own = scoring.blueprint.own
    is_usual = history_key(scoring.loss, call.metric) in ("test_loss", "test_accuracy")
    if not is_usual or (own and own.evaluate not in ("loss", "step")):
        raise InvalidInput("only a loss or the accuracy can be noised, and no evaluation step")
    return _with_metrics(scoring, [])


def _as_asked(trained: ModelSpec, callers: Plan) -> ModelSpec:
    asked = callers.blueprint
    of_labels = {key: getattr(asked.casting, key) for key in ("output_shape", "ignore_index")}
    changes = {key: getattr(asked, key) for key in _CALLERS_FIELDS}
    changes["casting"] = trained.casting.model_copy(update=of_labels)
    if not (callers.job.train.loss.is_balanced and asked.loss == trained.loss):
        changes["loss_options"] = asked.loss_options  # Only a trained model has balanced weights.
    return trained.model_copy(update=changes)


def _for_metric(usual: Scoring, metric: str | None) -> Scoring:
    blueprint = usual.blueprint
    known = {"loss", usual.loss.name, *(each.key for each in blueprint.metrics)}
    is_own = bool(blueprint.own and blueprint.own.evaluate != "loss")
    if metric is None or metric in known or (metric == "accuracy" and usual.has_accuracy):
        return usual
    if metric in BUILT_IN and metric != "accuracy":
        return _with_metrics(usual, [metric])
    if is_own and metric not in LOSSES:  # The user's code may return it.
        return usual
    if is_own or metric not in (*LOSSES, "accuracy"):
        raise InvalidInput(
            unknown("metric", metric, {*known, *BUILT_IN, *(() if is_own else LOSSES)})
        )
    name, shape = (
        {"accuracy": "cross_entropy", "mse": "l2"}.get(metric, metric),
        blueprint.casting.output_shape,
    )
    if shape is None or (name in CLASS_AXES and shape in ([], [1])):
        raise InvalidInput(f"{metric} does not suit a model whose output has the shape {shape}")
    blueprint = blueprint.model_copy(update={"loss": name, "loss_options": LossOptions()})
    has_accuracy = name not in ("l2", "l1", "cox")
    return _with_metrics(Scoring(blueprint, has_accuracy, Loss(name=name), usual.evaluate), [])


def _with_metrics(scoring: Scoring, names: list[str]) -> Scoring:
    specs, settings = [MetricSpec(key=k) for k in names], [MetricSettings(name=k) for k in names]
    return scoring._replace(
        blueprint=scoring.blueprint.model_copy(update={"metrics": specs}),
        evaluate=scoring.evaluate.model_copy(update={"metrics": settings}),
    )
