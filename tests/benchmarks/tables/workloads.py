"""The programs of the first table in docs/performance.md. Weights are random, so nothing is downloaded."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

SMALL_LLAMA = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 8000,
}


class Workload(NamedTuple):
    group: str
    prepare: Callable  # takes a compiler, and gives a function that makes one step and returns its results
    tolerance: float  # of the relative error against eager
    digest: Callable | None = None  # makes what is compared out of a step's results, if they are too large themselves


WORKLOADS = {}
# Gradients through ReLU and batch norm amplify rounding.
TOLERANCES = {"training": 3e-2, "text generation": 5e-2}


def workload(group, title):
    def register(prepare):
        WORKLOADS[title] = Workload(group, prepare, TOLERANCES.get(group, 1e-4))
        return prepare

    return register


def inference(function, make_inputs):
    """A step that alternates two sets of inputs, so that a remembered result is a wrong one."""
    batches = itertools.cycle([make_inputs(), make_inputs()])

    def step():
        with torch.no_grad():
            return function(*next(batches))

    return step


def training(function, parameters, make_inputs, loss_of):
    batches = itertools.cycle([make_inputs(), make_inputs()])
    parameters = list(parameters)

    def step():
        for parameter in parameters:
            parameter.grad = None
        loss = loss_of(function(*next(batches)))
        loss.backward()
        return loss.detach(), [parameter.grad for parameter in parameters if parameter.grad is not None]

    return step


def images(batch, size=224):
    return lambda: [torch.randn(batch, 3, size, size)]


def tokens(batch, length):
    return lambda: [torch.randint(5, 8000, (batch, length))]


@torch.no_grad()
def perturbed(model):
    """The model with noise on its constant parameters, since zero biases and scales hide whole branches."""
    for parameter in model.parameters():
        if parameter.numel() > 1 and parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def timm_model(name):
    import timm

    return perturbed(timm.create_model(name))


def transformers_model(auto_class, family, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(family, **settings)
    return perturbed(getattr(transformers, auto_class).from_config(config))


@workload("fused kernels", "bias, GELU and residual, 2048 x 1024")
def bias_gelu(compile):
    function = compile(lambda x, bias, skip: F.gelu(x + bias) * 0.5 + skip)
    return inference(function, lambda: [torch.randn(2048, 1024), torch.randn(1024), torch.randn(2048, 1024)])


@workload("fused kernels", "masked softmax, 64 x 200 x 200")
def masked_softmax(compile):
    function = compile(lambda scores, mask: (scores * 0.125).masked_fill(mask, -1e9).softmax(-1))
    return inference(function, lambda: [torch.randn(8, 8, 200, 200), torch.rand(8, 1, 1, 200) < 0.2])


@workload("fused kernels", "SwiGLU and RMS norm with gradients")
def gated_norm(compile):
    def function(x, gate, weight):
        hidden = F.silu(gate) * x
        return hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(2048, 768), (2048, 768), (768,)]]
    target = torch.randn(2048 * 768)
    return training(compile(function), leaves, lambda: leaves, lambda result: result.flatten().dot(target))


@workload("fused kernels", "capped cross-entropy with gradients")
def capped_cross_entropy(compile):
    logits = torch.randn(512, 16000, requires_grad=True)
    function = compile(lambda labels: F.cross_entropy(30 * torch.tanh(logits / 30), labels))
    return training(function, [logits], lambda: [torch.randint(16000, (512,))], lambda loss: loss)


def image_inference(name, batch, compile):
    return inference(compile(timm_model(name).eval()), images(batch))


for title, name, batch in [
    ("ResNet-50", "resnet50", 4),
    ("MobileNetV3", "mobilenetv3_large_100", 8),
    ("ViT-S", "vit_small_patch16_224", 4),
]:
    workload("inference", f"{title}, batch {batch}")(functools.partial(image_inference, name, batch))


@workload("inference", "BERT-base, 2 x 128 tokens")
def bert(compile):
    model = compile(transformers_model("AutoModel", "bert").eval())
    return inference(lambda ids: model(input_ids=ids)[0], tokens(2, 128))


@workload("inference", "GPT-2, 128 tokens")
def gpt2(compile):
    model = compile(transformers_model("AutoModelForCausalLM", "gpt2", use_cache=False).eval())
    return inference(lambda ids: model(input_ids=ids)[0], tokens(1, 128))


@workload("inference", "transposed convolutions, batch 32")
def image_generator(compile):
    layers = [nn.ConvTranspose2d(100, 256, 4)]
    for wide, narrow in itertools.pairwise([256, 128, 64, 32, 3]):
        layers += [nn.BatchNorm2d(wide), nn.ReLU(inplace=True), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)]
    return inference(compile(nn.Sequential(*layers, nn.Tanh()).eval()), lambda: [torch.randn(32, 100, 1, 1)])


@workload("training", "training ResNet-18, 8 images of 128 pixels")
def train_resnet(compile):
    model = timm_model("resnet18").train()
    labels = torch.randint(1000, (8,))
    return training(compile(model), model.parameters(), images(8, 128), lambda logits: F.cross_entropy(logits, labels))


def language_training(compile, model, make_inputs):
    compiled = compile(model.train())
    return training(lambda ids: compiled(input_ids=ids, labels=ids), model.parameters(), make_inputs, lambda x: x.loss)


@workload("training", "training a 4-layer BERT, 8 x 128 tokens")
def train_bert(compile):
    model = transformers_model(
        "AutoModelForMaskedLM",
        "bert",
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
        vocab_size=8000,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return language_training(compile, model, tokens(8, 128))


@workload("training", "training a 6-layer Llama, 4 x 128 tokens")
def train_llama(compile):
    model = transformers_model("AutoModelForCausalLM", "llama", use_cache=False, **SMALL_LLAMA)
    return language_training(compile, model, tokens(4, 128))


class Recommender(nn.Module):
    """Embeddings and dense features, crossed pairwise."""

    def __init__(self, tables=8, width=32):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20_000, width) for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + tables * (tables + 1) // 2, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense, sparse):
        base = self.bottom(dense)
        features = torch.stack([base, *[table(sparse[:, column]) for column, table in enumerate(self.tables)]], 1)
        rows, columns = torch.tril_indices(features.size(1), features.size(1), -1)
        crossed = (features @ features.mT)[:, rows, columns]
        return self.top(torch.cat([base, crossed], 1)).sigmoid()


@workload("training", "training a recommender, batch 2048")
def train_recommender(compile):
    model = Recommender()
    clicks = torch.rand(2048, 1).round()
    return training(
        compile(model),
        model.parameters(),
        lambda: [torch.randn(2048, 13), torch.randint(20_000, (2048, 8))],
        lambda chances: F.binary_cross_entropy(chances, clicks),
    )


def generation(compile, model):
    """A step that decodes a fixed text with a growing cache, and returns the logits."""
    model.forward = compile(model.eval().forward)

    def generate(ids):
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            pad_token_id=0,
            do_sample=False,
            min_new_tokens=32,
            max_new_tokens=32,
            return_dict_in_generate=True,
            output_logits=True,
            prefix_allowed_tokens_fn=lambda _, seen: [5 + len(seen)],
        ).logits

    return inference(generate, tokens(1, 16))


@workload("text generation", "32 tokens, 6-layer GPT-NeoX in bfloat16")
def generate_neox(compile):
    model = transformers_model(
        "AutoModelForCausalLM",
        "gpt_neox",
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=6,
        num_attention_heads=8,
        vocab_size=8000,
    )
    return generation(compile, model.bfloat16())


@workload("text generation", "32 tokens, 6-layer Llama")
def generate_llama(compile):
    return generation(compile, transformers_model("AutoModelForCausalLM", "llama", **SMALL_LLAMA))


@workload("calls", "one call on 16 elements")
def tiny_function(compile):
    function = compile(lambda x, y: torch.relu(x * y + 1))
    batches = itertools.cycle([(torch.randn(16), torch.randn(16)) for _ in range(2)])
    return lambda: function(*next(batches))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.action = nn.Linear(64, 6)
        self.value = nn.Linear(64, 1)

    def forward(self, observation):
        hidden = self.body(observation)
        return self.action(hidden).log_softmax(-1), self.value(hidden)


@workload("calls", "one call of a 3-layer policy")
def policy(compile):
    return inference(compile(Policy().eval()), lambda: [torch.randn(1, 24)])
