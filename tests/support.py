"""Small models and comparisons that many tests share."""

import copy

import onnxruntime
import torch
from torch import nn

import halka
from halka.graph import named_outputs
from halka.layers import WeightStore


def first(output):
    return next(iter(named_outputs(output).values())).detach()


def run(model, batch):
    with torch.no_grad():
        return first(model(**batch) if isinstance(batch, dict) else model(batch))


def on_reference(model, x):
    """Hooked stores make the layers decode their weights, and call PyTorch."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, WeightStore):
            module.register_forward_hook(lambda *_: None)
    return model(x)


def relative_error(found, exact):
    return float((found.float() - exact.float()).norm() / exact.float().norm())


def model_error(small, model, batch):
    return relative_error(run(small, batch), run(model, batch))


def batches(*shape, count=4):
    return [torch.randn(*shape) for _ in range(count)]


def correlated(rows, columns, count=4):
    """Batches whose columns vary together, as real activations do."""
    mix = torch.randn(columns // 4, columns)
    return [torch.randn(rows, len(mix)) @ mix + 0.3 * torch.randn(rows, columns) for _ in range(count)]


def tokens(rows=8, length=12, count=4):
    """Text batches in which each row but the first ends in padding."""
    lengths = [
        torch.randint(2, length + 1, (rows, 1)).index_fill(0, torch.tensor(0), length) for _ in range(count)
    ]
    masks = [(torch.arange(length) < ends).long() for ends in lengths]
    return [{"input_ids": torch.randint(1, 96, (rows, length)) * m, "attention_mask": m} for m in masks]


def stock_session(path):
    """The file as a user without halka would run it, with default options."""
    session = onnxruntime.InferenceSession(str(path))

    def predict(batch):
        named = batch if isinstance(batch, dict) else {session.get_inputs()[0].name: batch}
        return torch.from_numpy(session.run(None, {k: v.contiguous().numpy() for k, v in named.items()})[0])

    return predict


def stock_openvino(path):
    """As `stock_session`, for OpenVINO."""
    from halka.backends.openvino.file import core

    model = core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def predict(batch):
        named = batch if isinstance(batch, dict) else {0: batch}
        return torch.from_numpy(model({key: x.contiguous().numpy() for key, x in named.items()})[0])

    return predict


class SideBySide(nn.Module):
    """Many independent layers in one export, since each export takes seconds."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return torch.stack([layer(x) for layer in self.layers])


def stock_program(path):
    """As `stock_session`, for ExecuTorch. The result's `all` gives every output for a list of inputs."""
    from executorch.runtime import Runtime

    def execute(inputs):  # a method that stayed loaded would keep halka from setting the threads
        return Runtime.get().load_program(path).load_method("forward").execute(inputs)

    def predict(batch):
        return execute(list(batch.values()) if isinstance(batch, dict) else [batch])[0]

    predict.all = execute
    return predict


def exported(model, folder, example):
    """Export, and return a stock session on the file with what the export reported."""
    info = halka.export(model, folder / "model.onnx", example)
    return stock_session(folder / "model.onnx"), info


def mlp(inputs=64, hidden=96, outputs=16):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs)).eval()


def with_statistics(model):
    """Give each BatchNorm the statistics of a trained one."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor, low, high in ((module.running_mean, -0.2, 0.2), (module.running_var, 0.2, 0.6)):
                tensor.uniform_(low, high)
            nn.init.uniform_(module.weight, 0.7, 1.3)
            nn.init.uniform_(module.bias, -0.2, 0.2)
    return model.eval()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        y += x
        return y.relu()


class SmallResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 10)
        with_statistics(self)

    def forward(self, image):
        return self.head(self.blocks(self.stem(image)).mean((2, 3)))


def tiny_bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=96,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
        num_labels=3,
    )
    return transformers.BertForSequenceClassification(config).eval()


def tiny_gpt2(vocabulary=96):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=32, n_layer=1, n_head=2, n_positions=64, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


class PatchEncoder(nn.Module):
    """An image classifier that takes any size, and has tokens to merge."""

    def __init__(self, width=16, depth=2):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 10)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth)
        self.eval()

    def forward(self, image):
        return self.head(self.encoder(self.patches(image).flatten(2).transpose(1, 2)).mean(1))
