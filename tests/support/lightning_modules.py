"""LightningModules, apart from the rest because lightning is slow to import."""

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy


class Annealed(lightning.LightningModule):
    """Without `epochs`, its schedule spans as many as its trainer will run."""

    def __init__(self, epochs=None):
        super().__init__()
        self.layer, self.epochs = nn.Linear(6, 3), epochs

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, index):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        epochs = self.epochs or self.trainer.max_epochs
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)]
