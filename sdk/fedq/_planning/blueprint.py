"""What workers are told of a job's model, but for its form and its blobs."""

from torch import nn

from fedq._planning.signature import ModelSignature, Scoring
from fedq_common import code
from fedq_common.errors import users_code
from fedq_common.layer_names import frozen_statistics
from fedq_common.metrics.own import own_metric
from fedq_protos.data import PAD
from fedq_protos.forms import RecipeForm
from fedq_protos.job import Job
from fedq_protos.model_spec import MetricSpec, ModelSpec
from fedq_protos.names import Code

_NO_FORM = RecipeForm(factory=Code(name=""), args={})


def draft_blueprint(job: Job, model: nn.Module, signature: ModelSignature) -> ModelSpec:
    scoring, collate = Scoring.of(job), job.data.collate
    return ModelSpec(
        form=_NO_FORM,
        frozen=None,
        loss=scoring.loss,
        output=scoring.entry,
        casting=signature.casting.model_copy(update={"ignore_index": scoring.ignore_index}),
        arithmetic=job.train.arithmetic,
        frozen_buffers=frozen_statistics(model, job.model.freeze),
        loss_options=scoring.options.model_copy(update={"like": signature.like}),
        metrics=_metrics(job),
        gives_probabilities=signature.scores == "probabilities",
        collate="pad" if collate == PAD else code.identify(collate) if collate else None,
        strategy=strategy_version(job),
    )


def strategy_version(job: Job) -> Code | None:
    return code.identify(job.strategy.name) if ":" in job.strategy.name else None


def _metrics(job: Job) -> list[MetricSpec]:
    specs = []
    for each in job.evaluate.further_metrics:
        function = None if each.is_built_in else code.identify_metric(each.name)
        specs.append(MetricSpec(key=each.key, function=function, takes=each.takes, args=each.args))
        if function:
            with users_code(f"cannot make the metric {each.name}"):
                own_metric(specs[-1])
    return specs
