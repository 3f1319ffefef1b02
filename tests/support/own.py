"""Steps, loops, metrics, datasets and strategies, as users write them."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pad_sequence

from fedq.strategies import Strategy
from support.jobs import examples
from support.zoo import in_rehearsal


def named(**functions):
    """A job's keys for functions of this module."""
    return {key: f"{__name__}:{name}" for key, name in functions.items()}


def plain_step(model, batch, ctx):
    x, y = batch
    scores = model(x)
    return {"loss": cross_entropy(scores, y), "confidence": scores.softmax(1).amax(1).mean()}


def anchored_step(model, batch, ctx):
    x, y = batch
    drift = sum((p - ctx.start[name]).square().sum() for name, p in model.named_parameters())
    return cross_entropy(model(x), y) + ctx.args["mu"] / 2 * drift


def counting_step(model, batch, ctx):
    x, y = batch
    ctx.state["seen"] = ctx.state.get("seen", torch.tensor(0)) + len(x)
    loss = cross_entropy(model(x), y) * (1 + ctx.state["seen"] / 100)
    return {"loss": loss, "round": ctx.round, "rate": ctx.lr, f"of_{ctx.client}": 1}


def reconstruct(model, batch, ctx):
    x = batch[0] if isinstance(batch, list) else batch
    return mse_loss(model(x), x)


def contrastive_step(model, batch, ctx):
    scores = model(batch[0])
    return cross_entropy(scores @ scores.T, torch.arange(len(scores)))


def returning(model, batch, ctx):
    """Does as it is told, once training has really begun."""
    returned = {"loss": cross_entropy(model(batch[0]), batch[1])}
    if ctx.args.get("late") and in_rehearsal():
        return returned
    match ctx.args["fault"]:
        case "raise":
            returned["oops"] = ctx.args["no such key"]
        case "state":
            ctx.state["notes"] = [1, 2]
        case "frozen":
            model[0].bias.data.add_(1)
        case fault:
            returned["oops"] = {"text": "high", "vector": batch[1], "nan": float("nan")}[fault]
    return returned


def plain_fit(model, batches, ctx):
    optimizer, losses = torch.optim.SGD(model.parameters(), ctx.lr), []
    for x, y in batches:
        optimizer.zero_grad()
        (loss := cross_entropy(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return {"loss": np.mean(losses), "batches": len(batches)}


def averaging_fit(model, batches, ctx):
    """Keeps a moving average of one bias in a frozen one."""
    plain_fit(model, batches, ctx)
    model[0].bias.data[:3].lerp_(model[2].bias.data, 0.5)


def ditto_fit(model, batches, ctx):
    """Ditto (Li et al., ICML 2021): a model of the client's own, held near the global one."""
    plain_fit(model, batches, ctx)
    own = {k: ctx.state.get(k, v).clone().requires_grad_() for k, v in ctx.start.items()}
    optimizer = torch.optim.SGD(own.values(), ctx.lr)
    for x, y in batches:
        optimizer.zero_grad()
        drift = sum((own[k] - ctx.start[k]).square().sum() for k in own)
        (cross_entropy(torch.func.functional_call(model, own, x), y) + drift / 2).backward()
        optimizer.step()
    ctx.state.update(own)


def ditto_scores(model, batch, ctx):
    return torch.func.functional_call(model, ctx.state, batch[0]), batch[1]


def flipped_scores(model, batch, ctx):
    x, y = batch
    return {"outputs": -model(x), "labels": y, "size": x.abs().mean()}


def only_numbers(model, batch, ctx):
    return {"size": batch[0].abs().mean()}


def logit_scores(model, batch, ctx):
    return model(batch[0])[:, 0], batch[1]


@torch.no_grad()
def probability_scores(model, batch, ctx):
    return model(batch[0])[:, 0].sigmoid(), batch[1]


def huber(outputs, y):
    return nn.functional.huber_loss(outputs[:, 0], y.float())


def binary_step(model, batch, ctx):
    return nn.functional.binary_cross_entropy_with_logits(*logit_scores(model, batch, ctx))


def one_output():
    return nn.Linear(6, 1)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.size = nn.Linear(6, 5), nn.Linear(5, 3), nn.Linear(5, 1)


def items(form, rows=12):
    x, y = map(torch.tensor, examples(rows))
    forms = {
        "three": lambda i: (x[i], int(y[i]), x[i, 0]),
        "nested": lambda i: (x[i], (y[i], x[i, 0])),
        "dict": lambda i: {"image": x[i], "targets": {"kind": y[i], "size": x[i, 0]}},
        "label": lambda i: {"image": x[i], "label": y[i], "size": x[i, 0]},
    }
    return _Listed([forms[form](row) for row in range(rows)])


def two_heads_step(model, batch, ctx):
    match batch:
        case [x, [kind, size]] | [x, kind, size] | {"image": x, "label": kind, "size": size}:
            pass
        case {"image": x, "targets": {"kind": kind, "size": size}}:
            pass
    hidden = model.body(x).tanh()
    return cross_entropy(model.kind(hidden), kind) + mse_loss(model.size(hidden)[:, 0], size)


class _Listed(torch.utils.data.Dataset):
    def __init__(self, listed):
        self._items = listed

    def __len__(self):
        return len(self._items)

    def __getitem__(self, row):
        return self._items[row]


def sequences(rows=11):
    draw = torch.Generator().manual_seed(0)
    made = [torch.randint(1, 9, (2 + row % 5,), generator=draw) for row in range(rows)]
    return _Listed([(tokens, tokens % 3) for tokens in made])


def pad_with_nines(batch):
    x, y = zip(*batch, strict=True)
    return pad_sequence(x, True, 9), pad_sequence(y, True, -100)


def time_major(batch):
    return [pad_sequence(each)[:1].expand(7, -1) for each in zip(*batch, strict=True)]


class Tagger(nn.Module):
    """Its mean runs over the padding too, so any other padding would show."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, tokens):
        words = self.words(tokens)
        return self.head(words + words.mean(1, keepdim=True)).transpose(1, 2)


def sparse():
    return nn.Sequential(nn.EmbeddingBag(10, 3, sparse=True))


def matrices():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))


def sure_of(labels, outputs):
    return float(np.abs(outputs).max())


def no_number(labels, predictions):
    return "good"


def failing_metric(labels, predictions):
    return {}["no such key"]


class Halfway(Strategy):
    """Moves by a share of the mean change, which the clients name."""

    share: float = 0.5
    scalars = ("share",)

    def local_update(self, client):
        client.train()
        return client.change | {"scalar/share": self.share}

    def server_update(self, server, combined):
        return server.moved_by({k: combined["scalar/share"] * combined[k] for k in server.weights})


def die_once(mark):
    if mark and not Path(mark).exists():
        Path(mark).touch()
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
