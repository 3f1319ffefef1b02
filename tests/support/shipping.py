"""Sending a model as a job would, and receiving it as a worker would."""

import torch

from fedq._models.choice import choose_form
from fedq_common import code
from fedq_common.data.columns import call_for
from fedq_common.forms.loading import load_model
from fedq_protos.forms import Policy, PolicyReport, RecipeForm
from support.menagerie import cross_entropy


def terms(unavailable=None, **policy):
    return PolicyReport(**Policy(**policy).model_dump(), unavailable=unavailable or {})


def recipe(name, **args):
    return RecipeForm(factory=code.identify(name), args=args)


def ship(model, example, only=None, *, factory=None, sites=None):
    """By default to one site with the default lists, which also takes code if that is asked for."""
    if sites is None:
        sites = {"north": terms(models=["code"]) if only == "code" else terms()}
    return choose_form(model, example, factory=factory, sites=sites, seed=0, only=only)


def receive(packed, original, folder):
    for blob, content in packed.contents.items():
        (folder / blob.sha256).write_bytes(content)
    model = load_model(packed.form, lambda blob: folder / blob.sha256, seed=0)
    model.load_state_dict(original.state_dict())
    return model


def train(model, specimen, batches=((4, 6), (7, 9), (2, 3))):
    """A step of SGD for each number of rows and length. Gives the losses, then an eval loss."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)

    def loss_on(columns):
        args, kwargs = call_for(columns, specimen.style)
        return cross_entropy(model(*args, **kwargs), columns["y"])

    losses = []
    for seed, (rows, length) in enumerate(batches):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        losses.append(loss_on(specimen.columns(rows, length=length, seed=seed)))
        losses[-1].backward()
        optimizer.step()
    model.eval()
    return torch.stack([*losses, loss_on(specimen.columns(1))]).detach()
