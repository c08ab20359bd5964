"""The architectures of the table by family in docs/performance.md: unmodified, in eval mode, with random weights."""

import functools

import torch
from torch.utils._pytree import tree_leaves
from workloads import Workload, perturbed

# By family, those that run inference and those that also run a backward.
MODELS = {
    "text encoders": ("transformers/bert transformers/layoutlm", "transformers/deberta transformers/modernbert"),
    "text decoders and encoder-decoders": (
        "transformers/qwen3 transformers/t5",
        "transformers/opt transformers/falcon transformers/marian",
    ),
    "vision transformers and MLPs": (
        "transformers/deit timm/resmlp_12_224 timm/nest_tiny torchvision/vit_b_16",
        "timm/coat_lite_tiny timm/volo_d1_224",
    ),
    "dense convolutions": (
        "timm/resnet18 timm/inception_v3 torchvision/vgg11 torchvision/squeezenet1_0",
        "torchvision/resnet50 torchvision/inception_v3 torchvision/fcn_resnet50",
    ),
    "grouped convolutions": ("timm/dpn68", "timm/seresnext26d_32x4d timm/regnety_002"),
    "depthwise convolutions": (
        "timm/mnasnet_100 torchvision/mobilenet_v3_large",
        "timm/mobilenetv3_large_100 timm/convmixer_768_32 torchvision/efficientnet_v2_s",
    ),
}
# The settings of transformers' configurations that are made small, by their new value.
SHRUNK = {
    2: "num_hidden_layers num_layers encoder_layers decoder_layers num_decoder_layers",
    4: "num_attention_heads num_heads encoder_attention_heads decoder_attention_heads num_key_value_heads",
    16: "head_dim d_kv",
    64: "hidden_size d_model embedding_size word_embed_proj_dim",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
}


def from_transformers(name):
    import transformers

    defaults = transformers.AutoConfig.for_model(name)
    wanted = {defaults.attribute_map.get(key, key): size for size, keys in SHRUNK.items() for key in keys.split()}
    config = transformers.AutoConfig.for_model(name, **{key: wanted[key] for key in wanted.keys() & defaults.to_dict()})
    model = transformers.AutoModel.from_config(config)
    if model.main_input_name == "pixel_values":
        return model, [torch.randn(2, 3, config.image_size, config.image_size)], {}
    keywords = {"input_ids": torch.randint(5, 30, (2, 16))}
    keywords["attention_mask"] = (torch.arange(16) < torch.tensor([[16], [12]])).long()
    if config.is_encoder_decoder:
        keywords["decoder_input_ids"] = torch.randint(5, 30, (2, 8))
    return model, [], keywords


def from_timm(name):
    import timm

    model = timm.create_model(name)
    return model, [torch.randn(2, *model.default_cfg["input_size"])], {}


def from_torchvision(name):
    import torchvision

    has_backbone = name in torchvision.models.list_models(torchvision.models.segmentation)
    model = torchvision.models.get_model(name, **({"weights_backbone": None} if has_backbone else {}))
    side = 299 if isinstance(model, torchvision.models.Inception3) else 224
    return model, [torch.randn(1, 3, side, side)], {}


LIBRARIES = {"transformers": from_transformers, "timm": from_timm, "torchvision": from_torchvision}


def prepare(entry, trains, compile):
    library, name = entry.split("/")
    model, arguments, keywords = LIBRARIES[library](name)
    compiled = compile(perturbed(model).eval())
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    @torch.set_grad_enabled(trains)
    def step():
        results = tree_leaves(compiled(*arguments, **keywords))
        values = torch.cat([x.flatten() for x in results if torch.is_tensor(x) and x.is_floating_point()])
        if not trains:
            return values
        loss = (values * torch.linspace(-1, 2, len(values))).sum()
        return values, torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)

    return step


FAMILIES = {
    f"{entry}, {task}": Workload(family, functools.partial(prepare, entry, task == "training"), tolerance)
    for family, halves in MODELS.items()
    for entries, task, tolerance in zip(halves, ("inference", "training"), (1e-3, 3e-2), strict=True)
    for entry in entries.split()
}
