"""What `quantize` costs in quality, on pretrained models that it downloads: the table of docs/precision.md."""

import copy
import warnings
from pydoc_data.topics import topics

import pytest
import torch

import pycompile

transformers = pytest.importorskip("transformers")

TEXTS = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]  # Python's own manual
MARGIN = 0.01  # nats a token, for rounding inputs, which the plain formats leave out


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "quantize leaves")
        yield


def compiled_quantized(model, precision):
    quantized = pycompile.quantize(copy.deepcopy(model), precision)
    bits = 8 * sum(x.nbytes for x in quantized.parameters()) / sum(x.numel() for x in model.parameters())
    return pycompile.compile(quantized, fullgraph=True), f"{bits:.1f} bits a weight"


def in_plain_format(model, precision):
    """With weights as in llama.cpp's Q8_0 or Q4_0: groups of 32, scaled by their largest. Embeddings have 8 bits."""
    model = copy.deepcopy(model)
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    transposed = {x.weight for x in model.modules() if isinstance(x, transformers.Conv1D)}
    for weight in (x for x in model.parameters() if x.ndim == 2):
        groups = (weight.T if weight in transposed else weight).unflatten(1, (-1, 32))
        largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        low, high = (-127, 127) if weight in tables or precision == "int8" else (-8, 7)
        scales = largest / low
        groups.copy_((groups / scales).nan_to_num().round().clamp(low, high) * scales)
    return model


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_divergence_of_a_language_model(name, precision):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXTS[:8], max_length=192, truncation=True, return_tensors="pt").input_ids
    want = model(ids).logits.log_softmax(-1)

    def divergence(other):
        return (want.exp() * (want - other(ids).logits.log_softmax(-1))).sum(-1).mean().item()

    quantized, size = compiled_quantized(model, precision)
    ours, plain = divergence(quantized), divergence(in_plain_format(model, precision))
    print(f"\n{name} in {precision}: diverges by {ours:.4f} at {size}; the plain format by {plain:.4f}")
    assert ours <= plain + MARGIN


@pytest.mark.parametrize("precision, least", [("int8", 0.995), ("int4", 0.9)])
def test_cosine_of_sentence_embeddings(precision, least):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(TEXTS[:32], max_length=96, truncation=True, return_tensors="pt")
    quantized, size = compiled_quantized(model.eval(), precision)
    cosine = torch.cosine_similarity(quantized(**batch)[0].mean(1), model(**batch)[0].mean(1)).mean().item()
    print(f"\n{name} in {precision}: a cosine of {cosine:.4f} at {size}")
    assert cosine >= least


def test_logits_of_an_image_classifier():
    timm, datasets = pytest.importorskip("timm"), pytest.importorskip("sklearn.datasets")
    name = "timm/resnet18.a1_in1k"
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    photographs = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images]) / 255
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    crops = ((photographs - mean) / deviation).unfold(1, 224, 200).unfold(2, 224, 130).flatten(0, 2)
    quantized, size = compiled_quantized(model, "int8")
    got, want = quantized(crops), model(crops)
    error, agreed = (got - want).norm() / want.norm(), (got.argmax(1) == want.argmax(1)).sum()
    print(f"\n{name} in int8: logits off by {error:.3f} at {size}; {agreed} of {len(crops)} crops keep their class")
    assert error < 0.05
