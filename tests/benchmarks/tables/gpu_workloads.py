"""ResNet-50, BERT, GPT-2 and Llama at sizes for a GPU, with random weights, and small ones to rehearse with."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from workloads import Workload, inference, training

SAMPLES = 4096  # of each result that is compared
LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
SMALL = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = 1000  # which every vocabulary holds


class Sizes(NamedTuple):
    batch: int
    length: int  # of a text or its cache, or the side of an image


def resnet(is_small):
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 1, 1, 1] if is_small else [3, 4, 6, 3])
    if is_small:
        model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
        model.fc = torch.nn.Linear(256, 1000)
    return model.to(memory_format=torch.channels_last)


def language_model(family, is_small):
    import transformers

    settings = SMALL if is_small else LLAMA if family == "llama" else {}
    config = transformers.AutoConfig.for_model(family, use_cache=False, **settings)
    task = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return task.from_config(config)


def build(family, is_small):
    with torch.device("cuda"):
        return resnet(is_small) if family == "resnet" else language_model(family, is_small)


def make_batch(family, sizes, dtype):
    if family != "resnet":
        return [torch.randint(TOKENS, sizes, device="cuda")]
    images = torch.randn(sizes.batch, 3, sizes.length, sizes.length, device="cuda", dtype=dtype)
    return [images.to(memory_format=torch.channels_last)]


def prepare_inference(family, sizes, is_small, compile):
    """In bfloat16."""
    model = compile(build(family, is_small).bfloat16().eval())
    function = model if family == "resnet" else lambda ids: model(input_ids=ids).logits
    return inference(function, lambda: make_batch(family, sizes, torch.bfloat16))


def prepare_training(family, sizes, is_small, compile):
    """A forward under bfloat16 autocast and its backward, with the model's own dropout."""
    model = build(family, is_small).train()
    compiled, classes = compile(model), torch.randint(1000, (sizes.batch,), device="cuda")

    @torch.autocast("cuda", torch.bfloat16)
    def loss_of(x):
        return F.cross_entropy(compiled(x), classes) if family == "resnet" else compiled(input_ids=x, labels=x).loss

    return training(loss_of, model.parameters(), lambda: make_batch(family, sizes, torch.float32), lambda loss: loss)


def prepare_decoding(family, sizes, is_small, compile):
    """In bfloat16, the first tokens of a fixed text, one at a time, with a static cache."""
    import transformers

    model = build(family, is_small).bfloat16().eval()
    cache = transformers.StaticCache(config=model.config, max_cache_len=sizes.length)
    with torch.no_grad():  # the first call allocates the cache
        model(torch.randint(TOKENS, (sizes.batch, 1), device="cuda"), past_key_values=cache, use_cache=True)
    compiled = compile(model)

    def decode(text):
        cache.reset()
        return [compiled(ids, past_key_values=cache, use_cache=True).logits.clone() for ids in text]

    return inference(decode, lambda: [torch.randint(TOKENS, (sizes.length // 32, sizes.batch, 1), device="cuda")])


def samples(results):
    return tree_map_only(torch.Tensor, lambda x: x.flatten()[:: x.numel() // SAMPLES | 1], results)


def gradient_norms(results):
    """Each compiler draws its own dropout masks, so the gradients agree only in size."""
    loss, gradients = results
    return loss, [gradient.norm() for gradient in gradients]


# By task: what prepares a step, the tolerance, what is compared, and each model's sizes. The five
# processes of each of three workloads must fit one GPU of 80 GB together.
TASKS = {
    "inference": (
        (prepare_inference, 5e-2, samples),
        {"resnet": (128, 224), "bert": (32, 512), "gpt2": (8, 1024), "llama": (8, 1024)},
    ),
    "training": (
        (prepare_training, 0.15, gradient_norms),
        {"resnet": (64, 224), "bert": (16, 256), "gpt2": (4, 512), "llama": (4, 512)},
    ),
    "decoding": ((prepare_decoding, 5e-2, samples), {"gpt2": (8, 1024), "llama": (1, 1024)}),
}
NAMES = {"resnet": "ResNet-50", "bert": "BERT", "gpt2": "GPT-2", "llama": "Llama"}


def gpu_workloads(is_small):
    workloads = {}
    for task, ((prepare, tolerance, digest), models) in TASKS.items():
        for family, full_sizes in models.items():
            sizes = Sizes(2, 64) if is_small else Sizes(*full_sizes)
            title = f"{task}, {'small ' * is_small}{NAMES[family]}, {sizes.batch} x {sizes.length}"
            workloads[title] = Workload(task, functools.partial(prepare, family, sizes, is_small), tolerance, digest)
    return workloads
