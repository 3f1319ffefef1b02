import torch
from torch import nn
from torch.nn.functional import softplus

NOISE = 16


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid()
        )
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))


def fit(model, batches, ctx):
    generator, critic = model.generator, model.critic
    optimizers = [
        torch.optim.Adam(each.parameters(), ctx.lr, (0.5, 0.999)) for each in (critic, generator)
    ]
    for real in batches:
        fake = generator(torch.randn(len(real), NOISE, device=ctx.device))
        critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        descend(optimizers[0], critic_loss)
        generator_loss = softplus(-critic(fake)).mean()
        descend(optimizers[1], generator_loss)
    gap = (fake.mean(0) - real.mean(0)).abs().mean()
    return {"critic_loss": critic_loss, "generator_loss": generator_loss, "pixel_gap": gap}


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
