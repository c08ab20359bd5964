"""A training loop, unchanged but for one line. The short last batch makes the batch size symbolic."""

import timm
import torch
import torch.nn.functional as F

import pycompile

model = pycompile.compile(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
data = torch.utils.data.TensorDataset(torch.rand(22, 3, 64, 64), torch.randint(0, 4, (22,)))

losses = []
for pictures, labels in torch.utils.data.DataLoader(data, batch_size=8):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(pictures), labels)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
