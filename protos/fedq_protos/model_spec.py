"""How a worker builds a run's model, feeds it and scores it. Every task carries this."""

from typing import Literal

from pydantic import Field, JsonValue

from fedq_protos.data import Normalisation
from fedq_protos.forms import Form
from fedq_protos.names import Blob, Code
from fedq_protos.wire import Message, added

LIGHTNING = "lightning"

# How a model takes its inputs: model(a, b), model(a=a, b=b) or model({"a": a, "b": b}).
CallStyle = Literal["positional", "keywords", "dict"]
Precision = Literal["fp32", "bf16"]


class InputSpec(Message):
    """How stored columns become what the model and the loss take."""

    inputs: dict[str, str]  # each column's dtype
    floats: str
    divide_by: float = 1.0
    call: CallStyle = "positional"
    # For one example, where the output is a tensor. Labels are checked against it.
    output_shape: list[int] | None = None
    normalisation: Normalisation | None = added(None)
    # A label that does not count, besides -100.
    ignore_index: int | None = added(None)
    # Put in place of the input_ids that are masked, for a model that looks for it.
    padding_token: int | None = added(None)


class LossOptions(Message):
    label_smoothing: float = 0.0
    weight: list[float] | None = None
    pos_weight: list[float] | None = None
    # The built-in loss that a model's own has been found to equal, if any.
    like: str | None = None


class MetricSpec(Message):
    key: str
    # None if it is built in.
    function: Code | None = None
    takes: Literal["predictions", "outputs"] = "predictions"
    args: dict[str, JsonValue] = Field(default_factory=dict)


class OwnCode(Message):
    """The user's step, loop or evaluation step, and the batches that they are given."""

    step: Code | Literal["lightning"] | None = None
    fit: Code | None = None
    # What scores held-out data: a function, the training step, the model and loss, or nothing.
    evaluate: Code | Literal["lightning", "step", "loss", "nothing"] = "loss"
    # Whether the job's loss suits the outputs and labels that the function returns.
    has_loss: bool = True
    # Scoring reads what a client has kept, so each client has a score of its own.
    scores_by_client: bool = False
    args: dict[str, JsonValue] = Field(default_factory=dict)
    structure: JsonValue = None
    dtypes: dict[str, str] = Field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return bool(self.step or self.fit)


class Arithmetic(Message):
    """How the model computes. Its weights keep their dtype and, on the wire, their layout."""

    precision: Precision = "fp32"
    channels_last: bool = False

    def needs(self) -> list[str]:
        return ["bf16"] * (self.precision == "bf16") + ["channels_last"] * self.channels_last

    def keys_in_use(self) -> list[str]:
        return [f"train.{key}" for key in self.model_dump(exclude_defaults=True)]

    def privacy_objection(self) -> str | None:
        keys = " and ".join(self.keys_in_use())
        why = "DP-SGD and noised scores run the model record by record, in its own dtype and layout"
        return f"{why}; remove {keys}" if keys else None


class ModelSpec(Message):
    """How to build the model, feed it and score it."""

    form: Form
    frozen: Blob | None
    # The initial values of the layers that each client keeps for itself.
    personal: Blob | None = None
    loss: Code | str
    # The entry of a dict or tuple that the loss takes.
    output: str | int | None = None
    casting: InputSpec
    arithmetic: Arithmetic = added(Arithmetic())
    # Frozen tensors that training writes to, such as a moving average. They travel as buffers.
    changing_frozen: list[str] = added([])
    # Under DP-SGD: each call changes the model, in a way that does not depend on the records.
    updates_itself: bool = added(False)
    # A worker without this ability would train the model wrongly, and not notice.
    needs_model_state: bool = added(False)
    # The running statistics of frozen layers. They travel with the frozen parameters.
    frozen_buffers: list[str] = added([])
    # The module asks how long training is, so more rounds would change those already trained.
    spans_the_run: bool = added(False)
    loss_options: LossOptions = added(LossOptions())
    metrics: list[MetricSpec] = added([])
    gives_probabilities: bool = added(False)
    own: OwnCode | None = added(None)
    collate: Code | Literal["pad"] | None = added(None)
    tokenizer: Blob | None = added(None)
    # If it is a class beside the job.
    strategy: Code | None = added(None)
    # The form's factory makes a Flower client, and no module.
    is_flower: bool = added(False)

    @property
    def differs_by_client(self) -> bool:
        """Whether scoring needs what a client has kept."""
        return bool(self.personal or (self.own and self.own.scores_by_client))

    @property
    def loss_for_labels(self) -> Code | str:
        """They are checked as for this. A model's own loss would quote one that is out of range."""
        by_class = {
            "cross_entropy": "cross_entropy",
            "token_classes": "next_token",
            "next_token": "next_token",
        }
        return by_class.get(self.loss_options.like or "", self.loss)

    def functions(self) -> list[Code]:
        """All that it has a worker import, besides the form's factory."""
        own = self.own or OwnCode()
        named = [self.loss, self.collate, self.strategy, own.step, own.fit, own.evaluate]
        named += [each.function for each in self.metrics]
        return [each for each in named if isinstance(each, Code)]

    def needs(self) -> list[str]:
        return self.arithmetic.needs() + ["model_state"] * self.needs_model_state

    def blobs(self) -> list[Blob]:
        return [*self.form.blobs(), *filter(None, [self.frozen, self.personal, self.tokenizer])]
