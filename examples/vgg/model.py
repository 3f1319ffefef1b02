from torch import nn


class Vgg(nn.Module):
    """A small VGG, written as people write their own."""

    def __init__(self, num_classes, widths=(8, 8, 16, 16, 16)):
        super().__init__()
        self.features = nn.Sequential()
        for inputs, outputs in zip((3, *widths), widths, strict=False):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            self.features.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
        self.classifier = nn.Linear(widths[-1] * 7 * 7, num_classes)

    def forward(self, x):
        x = self.features(x)
        return self.classifier(x.view(x.size(0), -1))
