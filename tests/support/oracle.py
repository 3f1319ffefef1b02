"""Federated averaging as anyone would write it in plain PyTorch, sharing no code with fedq."""

import copy
import itertools

import torch
from safetensors.torch import save_file


def start_from(job, model):
    """Make the job begin with this model's weights."""
    state = {name: value.clone().contiguous() for name, value in model.state_dict().items()}
    save_file(state, job.folder / "start.safetensors")
    job.change(model={"weights": "start.safetensors"}, train={"shuffle": False})
    return model


def endless_batches(x, y, size):
    pairs = zip(torch.tensor(x).split(size), torch.tensor(y).split(size), strict=True)
    return itertools.cycle(pairs)


def fed_avg(model, clients, *, rounds, optimizer, loss=None, size=8, steps=None, epochs=1, **more):
    """Returns each round's training loss. `keep` carries optimizers over; `lrs` is by round."""
    loss = loss or torch.nn.functional.cross_entropy
    sizes = size if isinstance(size, list) else [size] * len(clients)
    batches = [endless_batches(x, y, each) for (x, y), each in zip(clients, sizes, strict=True)]
    replicas = [copy.deepcopy(model) for _ in clients]
    optimizers = [optimizer(replica.parameters()) for replica in replicas]
    losses = []
    for number in range(rounds):
        counts, loss_sum = [0] * len(clients), 0.0
        for index, replica in enumerate(replicas):
            replica.load_state_dict(model.state_dict())
            if not more.get("keep"):
                optimizers[index] = optimizer(replica.parameters())
            if "lrs" in more:
                optimizers[index].param_groups[0]["lr"] = more["lrs"][number]
            per_epoch = -(-len(clients[index][0]) // sizes[index])
            for x, y in itertools.islice(batches[index], steps or epochs * per_epoch):
                optimizers[index].zero_grad()
                value = loss(replica(x), y)
                value.backward()
                optimizers[index].step()
                counts[index] += len(x)
                loss_sum += value.item() * len(x)
        model.load_state_dict(average([replica.state_dict() for replica in replicas], counts))
        losses.append(loss_sum / sum(counts))
    return losses


def average(states, counts):
    def merge(values):
        if not values[0].is_floating_point():
            return max(values)
        return sum(n * value.double() for n, value in zip(counts, values, strict=True)) / sum(
            counts
        )

    return {name: merge([state[name] for state in states]) for name in states[0]}
