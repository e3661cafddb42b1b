import torch
from torch import nn

VERSION = torch.__version__
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # as JAX has it


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 10)),
    )


MODELS = {"cnn": cnn, "regression": lambda: nn.Linear(13, 1)}


class Contestant:
    """Channels-last, with a fused optimizer; eager, or through `torch.compile`."""

    def __init__(self, name, workload, variant, data):
        model = MODELS[name]().to(DEVICE, memory_format=torch.channels_last)
        x, y = (torch.from_numpy(array).to(DEVICE) for array in data)
        x = x.permute(0, 1, 4, 2, 3) if x.ndim == 5 else x
        self.batches = list(zip(x, y.long() if workload.classes else y, strict=True))
        optimizer = torch.optim.Adam if workload.classes else torch.optim.SGD
        self.optimizer = optimizer(model.parameters(), workload.learning_rate, fused=True)

        def loss(x, y):
            if workload.classes:
                return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
            return nn.functional.mse_loss(model(x), y)

        self.loss = torch.compile(loss) if variant == "compile" else loss

    def train(self):
        for batch in self.batches:
            self.optimizer.zero_grad()
            (loss := self.loss(*batch)).backward()
            self.optimizer.step()
        loss.item()
        return len(self.batches)
