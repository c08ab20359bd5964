"""Which layers `quantize` converts, and what becomes of the model around them."""

import copy
import warnings
import weakref

import pytest
import torch
from helpers import assert_compiled
from torch import nn
from torch.nn.utils import parametrizations

import pycompile

pytestmark = pytest.mark.filterwarnings("error:quantize leaves")


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def quantized_names(model):
    return [name for name, module in model.named_modules() if hasattr(module, "weight_integers")]


def stack():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(40, 32), nn.Linear(32, 32), nn.Linear(32, 40, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.body(self.table(ids)))


def test_in_place_and_the_floats_are_freed():
    model = stack()
    first, weight = model[0], weakref.ref(model[0].weight)
    assert pycompile.quantize(model, "int4") is model and model[0] is first
    assert weight() is None
    assert quantized_names(model) == ["0", "2.0", "2.1"]
    assert "int4" in repr(model)


def test_quantizing_draws_no_random_numbers():
    model = nn.Sequential(Transposed(), nn.Linear(8, 8))
    state = torch.get_rng_state()
    pycompile.quantize(model, "int8")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "skip, names", [("2", ["0"]), (["0"], ["2.1"]), ({"2.1"}, ["0", "2.0"]), ("2.*", ["0"]), ([], ["0", "2.0", "2.1"])]
)
def test_skip(skip, names):
    assert quantized_names(pycompile.quantize(stack(), "int8", skip=skip)) == names


@pytest.mark.parametrize(
    "precision, skip, value, words",
    [
        ("int3", None, 0, "'int8', 'int4'"),
        (torch.int8, None, 0, "unknown precision"),
        ("int8", "head", 0, "no such module"),
        ("int8", None, torch.nan, "weight of 2.1 has a NaN"),
        ("int4", None, -torch.inf, "weight of 2.1 has a NaN or an infinity"),
    ],
)
def test_errors_come_before_any_change(precision, skip, value, words):
    model = stack()
    model[2][1].weight.data[3, 3] = value
    with pytest.raises(ValueError, match=words):
        pycompile.quantize(model, precision, skip=skip)
    assert not quantized_names(model)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="was given a function"):
        pycompile.quantize(stack, "int8")
    with pytest.raises(TypeError, match="names of modules"):
        pycompile.quantize(stack(), "int8", skip=[nn.Linear])


def test_one_warning_names_what_is_left():
    left = {
        "depthwise": nn.Conv2d(32, 32, 3, groups=32),
        "stem": nn.Conv2d(3, 32, 3),
        "bounded": nn.Embedding(9, 32, max_norm=1),
        "normed": parametrizations.weight_norm(nn.Linear(32, 32)),
        "lazy": nn.LazyLinear(4),
        "complex": nn.Linear(4, 4, dtype=torch.cfloat),
        "recurrent": nn.GRU(4, 4),
        "compiled": pycompile.compile(nn.Linear(4, 4)),
    }
    model = nn.ModuleDict({"served": nn.Linear(4, 4), **left})
    with pytest.warns(UserWarning) as caught:
        pycompile.quantize(model, "int8")
    [warning] = caught
    assert warning.filename == __file__
    assert [name for name in model if name in str(warning.message)] == list(left)
    assert quantized_names(model) == ["served"]


def test_twice():
    model, x = pycompile.quantize(stack(), "int8", skip="2"), torch.randn(3, 32)
    want = model[0](x)
    pycompile.quantize(model, "int8")
    with pytest.warns(UserWarning, match="already quantized to int8"):
        pycompile.quantize(model, "int4")
    assert torch.equal(model[0](x), want) and len(quantized_names(model)) == 3


def test_tied_weights_stay_tied():
    model, ids = Tied(), torch.arange(40)
    want = model(ids)
    for copied in (pycompile.quantize(model, "int4"), copy.deepcopy(model).double().float()):
        assert copied.head.weight_integers is copied.table.weight_integers
        assert copied.head.weight_scales is copied.table.weight_scales
        assert error(copied(ids), want) < 0.12


def test_a_head_bears_huge_inputs_at_constant_columns():
    model, x = Tied(), torch.randn(5, 32, requires_grad=True)
    model.head.weight.data[:, 3], x.data[:, 3] = 0.5, 1000
    want = model.head(x)
    got = pycompile.quantize(model, "int8").half().float().head(x)
    assert error(got.log_softmax(1), want.log_softmax(1)) < 0.02 and error(got, want) < 1e-3
    assert error(*[torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)]) < 0.02


def test_a_tie_with_a_skipped_module_is_kept():
    with pytest.warns(UserWarning, match="table: the weight is shared"):
        model = pycompile.quantize(Tied(), "int8", skip="head")
    assert model.head.weight is model.table.weight and quantized_names(model) == ["body"]


def test_hooks_and_shared_modules():
    layer, seen = nn.Linear(32, 32), []
    handle = layer.register_forward_hook(lambda module, args, result: seen.append(module))
    model = pycompile.quantize(nn.Sequential(layer, layer), "int8")
    model(torch.randn(32))
    handle.remove()
    model(torch.randn(32))
    assert seen == [layer, layer]


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 3


class Reading(nn.Linear):
    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight.T).relu()


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(32, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x @ self.weight + self.bias


class Rectified(Transposed):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("make", [lambda: Scaled(32, 8), lambda: Reading(32, 8), Transposed])
def test_other_classes_keep_their_meaning(make):
    layer, x = make(), torch.randn(5, 32)
    cls, want = type(layer), layer(x)
    pycompile.quantize(layer, "int8")
    assert isinstance(layer, cls) and 0 < error(layer(x), want) < 0.02
    assert error(pycompile.compile(layer)(x), layer(x)) < 1e-3
    assert_compiled()


def test_a_lookalike_is_not_taken_for_a_linear_layer():
    with pytest.warns(UserWarning, match="Rectified has no quantized form"):
        assert not quantized_names(pycompile.quantize(Rectified(), "int8"))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.detach().__setitem__(0, 1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.data.__iadd__(1),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: torch.neg(torch.ones(4, 4), out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 4))),
    ],
)
def test_a_write_to_the_weight_is_refused_and_not_lost(write):
    with pytest.raises(RuntimeError, match="cannot be changed"):
        write(pycompile.quantize(nn.Linear(4, 4), "int8"))


def test_a_compiled_module_can_be_quantized():
    model, x = stack(), torch.randn(5, 32)
    compiled = pycompile.compile(model, freezing=True)
    with torch.no_grad():
        before = compiled(x)
        assert pycompile.quantize(compiled, "int4") is compiled
        assert error(compiled(x), model(x)) < 0.01 < error(model(x), before)
    assert_compiled(2)


def test_under_inference_mode_it_can_still_be_trained_through():
    model = stack()
    with torch.inference_mode():
        pycompile.quantize(model, "int8")
    model(torch.randn(2, 32)).sum().backward()
    assert model[0].bias.grad.any()


@pytest.mark.parametrize("is_padded", [False, True])
def test_torchs_encoder_calls_its_quantized_layers(is_padded):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 6, 32), (torch.arange(6) >= torch.tensor([[4], [6]])) if is_padded else None
    want = model(x, src_key_padding_mask=padding)
    with warnings.catch_warnings(action="ignore"):
        pycompile.quantize(model, "int8")
    with torch.no_grad():
        got = model(x, src_key_padding_mask=padding)
        assert 0 < error(got, want) < 0.02
        assert error(pycompile.compile(model)(x, src_key_padding_mask=padding), got) < 5e-4
    assert_compiled(fallbacks=None)


def language_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True)
    sizes |= dict(intermediate_size=128, num_key_value_heads=1, head_dim=32, d_ff=128, d_kv=32, num_decoder_layers=1)
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(name, **sizes, bos_token_id=0, eos_token_id=1, decoder_start_token_id=0)
    return auto.from_config(config).eval()


@pytest.mark.parametrize("name", ["gpt2", "t5", "gemma"])
def test_transformers(name, tmp_path):
    model, ids = language_model(name), torch.randint(2, 96, (2, 7))
    with torch.no_grad():
        want = model(ids, labels=ids).logits
        pycompile.quantize(model, "int8")
        assert not [name for name, x in model.named_parameters() if x.ndim > 1 and x.requires_grad]
        got = model(ids, labels=ids).logits
        assert error(got, want) < 0.05
        assert error(pycompile.compile(model)(ids, labels=ids).logits, got) < 0.01
    assert_compiled(fallbacks=None)
    model.tie_weights()
    assert model.half().dtype == torch.float16
    assert model.generate(ids, max_new_tokens=2, pad_token_id=0).shape[0] == 2
    model.save_pretrained(tmp_path)


def test_lora_trains_on_top():
    peft = pytest.importorskip("peft")
    model, ids = pycompile.quantize(language_model("llama"), "int4"), torch.randint(2, 96, (2, 7))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02)
    compiled, losses = pycompile.compile(model), []
    for _ in range(8):
        losses.append(loss := compiled(ids, labels=ids).loss)
        loss.backward()
        assert all(x.grad is not None for x in optimizer.param_groups[0]["params"])
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.2
    assert_compiled(fallbacks=None)
    with pytest.raises(RuntimeError, match="merge adapters into it"):
        model.merge_and_unload()


def test_int4_keeps_small_layers_and_heads_in_int8():
    def stored(**layers):
        model = pycompile.quantize(nn.ModuleDict(layers), "int4")
        return [(x.weight_integers.dtype, x.weight_scales.shape[1], x.input_group) for x in model.values()]

    assert stored(large=nn.Linear(256, 256)) == [(torch.uint8, 8, 128)]
    assert stored(large=nn.Linear(256, 256), small=nn.Linear(256, 8)) == [(torch.uint8, 4, 128), (torch.int8, 1, 128)]
    assert stored(table=nn.Embedding(99, 256), head=nn.Linear(256, 99)) == [(torch.int8, 1, 128)] * 2
