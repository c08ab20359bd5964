"""Small models from torch and from libraries, with random weights and no dropout."""

import pytest
from torch import nn

VOCABULARY = 1000
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SETTINGS = {
    "bert": {"intermediate_size": 256, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": {"intermediate_size": 256},
    "llama": {"intermediate_size": 256, "num_key_value_heads": 2},
}


def language_model(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SIZES, **SETTINGS[family])
    task = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return task.from_config(config)


def encoder_layer(dropout=0.0):
    """Of width 64."""
    return nn.TransformerEncoderLayer(64, 4, 128, dropout, "gelu", batch_first=True)


def named_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
