"""ResNet-50 inference. An argument names another timm model."""

import sys

import timm
import torch

import pycompile

model = timm.create_model(sys.argv[1] if sys.argv[1:] else "resnet50.a1_in1k", pretrained=True).eval()
model = pycompile.compile(model)

pictures = torch.rand(2, 3, 224, 224)
with torch.no_grad():
    scores = model(pictures).softmax(-1)
print(scores.topk(3))
