"""A case in plain PyTorch, sharing no code with fedq. Each client's round has a new model."""

import torch
from torch import nn

from support.awkward.cases import NO_CLIPPING, ROUNDS, STRATEGIES
from support.awkward.models import TASKS


class PlainRun:
    def __init__(self, case, start):
        self.case, self.weights = case, dict(start)
        self.trained = list(_trainable(self._model()))
        self.velocity, self.control = self._zeros(), self._zeros()
        self.controls = [self._zeros() for _ in case.sizes]
        self.kept = {}
        for _ in range(ROUNDS):
            self._merge([self._train(client) for client in range(len(case.sizes))])

    @torch.no_grad()
    def test_loss(self):
        x, y = map(torch.tensor, self.case.test_data)
        return TASKS[self.case.task].plain_loss()(self._model().eval()(x), y).item()

    def _zeros(self):
        return {name: torch.zeros_like(self.weights[name]) for name in self.trained}

    def _model(self):
        model = self.case.model()
        model.load_state_dict(self.weights)
        return model.train()

    def _optimizer(self, parameters, owner):
        settings = dict(self.case.optimizer)
        kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings.pop("name")]
        optimizer = kind(parameters.values(), **settings)
        if owner in self.kept and (self.case.keeps_state or owner == "server"):
            optimizer.load_state_dict(self.kept[owner].state_dict())
        self.kept[owner] = optimizer
        return optimizer

    def _train(self, client):
        """Returns the client's state dict, and the sum of its gradients."""
        case, model, loss = self.case, self._model(), TASKS[self.case.task].plain_loss()
        parameters, total = _trainable(model), self._zeros()
        optimizer = self._optimizer(parameters, client)
        x, y = (torch.tensor(each).split(case.batch_size) for each in case.clients[client])
        batches = list(zip(x, y, strict=True)) * case.epochs
        for batch in batches:
            gradients = _gradients(model, loss, *batch)
            if case.max_grad_norm not in (None, NO_CLIPPING):
                gradients = self._clipped(*batch)
            for name, parameter in parameters.items():
                parameter.grad = self._corrected(client, name, parameter, gradients[name])
                total[name] += 0 if gradients[name] is None else gradients[name]
            if case.strategy != "fed_avg_g":
                optimizer.step()
        self.controls[client] = {name: each / len(batches) for name, each in total.items()}
        return model.state_dict(), total

    def _clipped(self, x, y):
        total = self._zeros()
        for record in zip(x.split(1), y.split(1), strict=True):
            found = _gradients(self._model(), TASKS[self.case.task].plain_loss(), *record)
            found = {name: each for name, each in found.items() if each is not None}
            norm = sum(each.square().sum() for each in found.values()).sqrt()
            for name, each in found.items():
                total[name] += each * min(1, self.case.max_grad_norm / norm) / len(x)
        return total

    def _corrected(self, client, name, parameter, gradient):
        strategy = self.case.strategy
        if gradient is None and not (self.case.max_grad_norm and parameter.requires_grad):
            return None
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        if strategy == "fed_prox":
            return gradient + STRATEGIES[strategy]["mu"] * (parameter.detach() - self.weights[name])
        if strategy == "scaffold":
            return gradient + self.control[name] - self.controls[client][name]
        return gradient

    def _merge(self, results):
        states, sums = zip(*results, strict=True)
        merged = self._combined(states)
        if self.case.strategy == "scaffold":
            self.control = self._combined(self.controls)
        if self.case.strategy == "fed_avg_m":
            for name in self.trained:
                change = merged[name] - self.weights[name]
                self.velocity[name] = (
                    STRATEGIES["fed_avg_m"]["momentum"] * self.velocity[name] + change
                )
                merged[name] = self.weights[name] + self.velocity[name]
        model = self._model()
        parameters = _trainable(model)
        if self.case.strategy == "fed_avg_g":
            for name, gradient in self._combined(sums).items():
                parameters[name].grad = gradient
            self._optimizer(parameters, "server").step()
            merged |= {name: each.detach() for name, each in parameters.items()}
        first_names = {each: name for name, each in parameters.items()}
        live = model.state_dict(keep_vars=True)
        self.weights = {name: merged[first_names.get(live[name], name)] for name in merged}

    def _combined(self, states):
        def combine(values):
            if not (values.is_floating_point() or values.is_complex()):
                return values.amax(0)
            if values.is_complex():
                return torch.view_as_complex(combine(torch.view_as_real(values)))
            if self.case.strategy == "median":
                return values.median(0).values
            shares = torch.tensor(self.case.sizes).double() / sum(self.case.sizes)
            return torch.tensordot(shares, values.double(), 1).to(values.dtype)

        return {name: combine(torch.stack([each[name] for each in states])) for name in states[0]}


def _trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def _gradients(model, loss, x, y):
    model.zero_grad()
    # Plain BatchNorm raises on one row, where fedq says that it uses the running statistics.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.train(len(x) > 1)
    loss(model(x.clone()), y).backward()
    return {
        name: None if each.grad is None else each.grad.to_dense().clone()
        for name, each in model.named_parameters()
    }
