"""Two pretrained models, as people deploy them. Each comes with an example to export, and some calls."""

import pytest
import torch
from exports import dynamic
from torch import nn


class SentenceEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids, mask):
        hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def sentences(batch, length):
    lengths = torch.linspace(length, length // 2, batch).long()
    return torch.randint(1000, 20000, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def mini_lm():
    example = [dynamic(x, 0, 1) for x in sentences(4, 64)]
    return SentenceEmbedding().eval(), example, [sentences(1, 16), sentences(4, 64), sentences(16, 128)]


def resnet_50():
    model = pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)
    return model.eval(), [torch.randn(1, 3, 224, 224)], [[torch.randn(1, 3, 224, 224)]]


DEPLOYED = {"ResNet-50": resnet_50, "all-MiniLM-L6-v2": mini_lm}
