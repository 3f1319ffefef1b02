import torch
from torch import nn


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down, self.bottom = block(3, width), block(width, 2 * width)
        self.rise = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up, self.head = block(2 * width, width), nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skipped = self.down(x)
        risen = self.rise(self.bottom(nn.functional.max_pool2d(skipped, 2)))
        return self.head(self.up(torch.cat([skipped, risen], 1)))
