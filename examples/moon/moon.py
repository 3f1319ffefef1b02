"""MOON (Li, He and Song, CVPR 2021): keep a client's features near the global model's."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cosine_similarity, cross_entropy


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        features = self.body(x)
        return {"logits": self.head(features), "features": features}


def step(model, batch, ctx):
    x, y = batch
    output = model(x)
    with torch.no_grad():
        weights = ctx.start, previous_weights(model, ctx)
        others = [functional_call(model, each, x)["features"] for each in weights]
    likeness = torch.stack([cosine_similarity(output["features"], each) for each in others], 1)
    contrast = cross_entropy(likeness / ctx.args["temperature"], torch.zeros_like(y))
    loss = cross_entropy(output["logits"], y) + ctx.args["mu"] * contrast
    return {"loss": loss, "contrast": contrast}


def previous_weights(model, ctx):
    """Those that this client ended its last round with."""
    if ctx.state.get("round") != ctx.round:
        ctx.state["round"] = torch.tensor(ctx.round)
        for name, live in model.state_dict().items():
            ctx.state[f"previous/{name}"] = ctx.state.get(f"latest/{name}", live).clone()
            ctx.state[f"latest/{name}"] = live  # No copy, so it is saved as the round leaves it.
    return {name: ctx.state[f"previous/{name}"] for name in ctx.start}
