import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import resnet_stages

VERSION = torch.__version__
DEVICE, PLACE = ("gpu", "cuda") if torch.cuda.is_available() else ("cpu", "cpu")
torch.set_flush_denormal(True)  # as XLA does; without it, a long run slows down
torch.backends.cudnn.benchmark = True
# TF32 on a GPU, as JAX has it. cuDNN's convolutions and recurrences have it by default.
torch.set_float32_matmul_precision("high" if DEVICE == "gpu" else "highest")


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.fc = (
            nn.Conv2d(1, 20, 5),
            nn.Conv2d(20, 50, 5),
            nn.Linear(800, 10),
        )

    def forward(self, x):
        x = functional.max_pool2d(self.conv1(x).relu_(), 2)
        return self.fc(functional.max_pool2d(self.conv2(x).relu_(), 2).flatten(1))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(784, 512), nn.Linear(512, 256), nn.Linear(256, 10)])

    def forward(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x).relu_()).relu_())


def conv(inputs, outputs, window, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3), nn.BatchNorm2d(width)
        projection = [conv(inputs, width, 1, stride), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, large=False):
        super().__init__()
        self.conv1 = conv(3, 64, 7, 2) if large else conv(3, 16, 3)
        self.bn1 = nn.BatchNorm2d(self.conv1.out_channels)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if large else nn.Identity()
        self.stages = [nn.Sequential(*(Block(*b) for b in s)) for s in resnet_stages(large)]
        for i, stage in enumerate(self.stages, 1):
            self.add_module(f"layer{i}", stage)
        self.fc = nn.Linear(512, 1000) if large else nn.Linear(64, 10)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        for stage in self.stages:
            x = stage(x)
        return self.fc(x.mean((2, 3)))


def separable():
    convs = [conv(3, 64, 3)]
    for _ in range(4):
        convs += [conv(64, 64, 3, groups=64), conv(64, 64, 1)]
    layers = [layer for c in convs for layer in (c, nn.BatchNorm2d(64), nn.ReLU(inplace=True))]
    return nn.Sequential(
        *layers, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(64, 10)
    )


class GPTBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(256), nn.LayerNorm(256)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(256, 768), "c_proj": nn.Linear(256, 256)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(256, 1024), "c_proj": nn.Linear(1024, 256)})

    def forward(self, x):
        qkv = self.attn.c_attn(self.ln_1(x)).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.attn.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe, self.ln_f = (
            nn.Embedding(256, 256),
            nn.Embedding(256, 256),
            nn.LayerNorm(256),
        )
        self.h = nn.Sequential(*(GPTBlock() for _ in range(4)))
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight
        if torch.is_autocast_enabled(PLACE):  # which would leave the residual stream in float32
            x = x.to(torch.get_autocast_dtype(PLACE))
        return self.ln_f(self.h(x)) @ self.wte.weight.T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(256, 256, batch_first=True), nn.Linear(256, 10)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


MODELS = {
    "cnn": CNN,
    "mlp": MLP,
    "resnet": ResNet,
    "resnet18": lambda: ResNet(large=True),
    "separable": separable,
    "gpt": GPT,
    "lstm": Recurrent,
    "regression": lambda: nn.Linear(13, 1),
}


def wait():
    if DEVICE == "gpu":
        torch.cuda.synchronize()


def captured(step, batch):
    """`step` as one CUDA graph, with the optimizer in it, as a jitted step has."""
    held, graph, stream = [x.clone() for x in batch], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    # Compiling, tuning and the optimizer's first step cannot be recorded, so they come before.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*held)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step(*held)

    def replay(*batch):
        for place, x in zip(held, batch, strict=True):
            place.copy_(x)
        graph.replay()

    return replay


class Contestant:
    """Channels-last, with a fused optimizer; eager, or through `torch.compile`.

    On a GPU, "graphs" is the compiler's own mode for CUDA graphs, which leaves the optimizer
    outside them, and "captured" records the whole compiled step.
    """

    def __init__(self, name, workload, variant, data):
        model = MODELS[name]().to(PLACE, memory_format=torch.channels_last)
        x, y = (torch.from_numpy(array).to(PLACE) for array in data)
        x = x.permute(0, 1, 4, 2, 3) if x.ndim == 5 else x
        self.batches = list(zip(x, y.long() if workload.classes else y, strict=True))
        adam = functools.partial(torch.optim.Adam, capturable=variant == "captured")
        kind = adam if workload.classes else torch.optim.SGD
        # A captured graph has only the addresses of its state, so it must be kept here.
        self.optimizer = kind(model.parameters(), workload.learning_rate, fused=True)

        def mixed(x):
            # A CUDA graph cannot hold autocast's cache, and no weight is cast twice.
            with torch.autocast(PLACE, getattr(torch, workload.dtype), cache_enabled=False):
                return model(x).float()

        forward = model if workload.dtype == "float32" else mixed

        def loss(x, y):
            if workload.classes:
                return functional.cross_entropy(forward(x).flatten(0, -2), y.flatten())
            return functional.mse_loss(forward(x), y)

        def step(x, y):
            self.begin()
            self.optimizer.zero_grad()
            self.loss(x, y).backward()
            self.optimizer.step()

        self.loss, self.forward = loss, forward
        if variant != "eager":
            self.loss = torch.compile(loss, mode="reduce-overhead" if variant == "graphs" else None)
            mode = None if variant == "compile" else "reduce-overhead"
            self.forward = torch.compile(forward, mode=mode)
        self.model, self.x, self.graphs = model, x[0, :1], variant == "graphs"
        self.step = captured(step, self.batches[0]) if variant == "captured" else step

    def begin(self):
        """Tell the compiler's graphs that the last call's results may be overwritten."""
        if self.graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def train(self):
        if not self.model.training:
            self.model.train()
        for batch in self.batches:
            self.step(*batch)
        wait()
        return len(self.batches)

    def infer(self):
        if self.model.training:
            self.model.eval()
        self.begin()
        with torch.inference_mode():
            self.forward(self.x)
        wait()
        return 1

    def share_weights(self, path):
        """Take fnn's weights, and return their loss on the first batch."""
        with np.load(path) as file:
            tensors = {name: torch.from_numpy(file[name]) for name in file}
        # GPT-2's dense weights are stored (in, out).
        self.model.load_state_dict({n: t.t() if ".c_" in n else t for n, t in tensors.items()})
        self.model.eval()
        return self.loss(*self.batches[0]).item()
