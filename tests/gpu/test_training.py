import functools

import pytest
import torch
import torch.nn.functional as F
from gpu.models import VOCABULARY, encoder_layer, language_model, named_gradients
from gpu.stories import check
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_a_padded_language_model_under_autocast(family, device):
    def story(run):
        model = run.place(language_model(family)).train()
        ids = run.randint(VOCABULARY, 4, 50)
        mask = (torch.arange(50) < torch.tensor([[50], [41], [50], [17]])).to(device).long()
        with run.autocast():
            loss = run.compile(model)(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss
        loss.backward()
        return loss, named_gradients(model)

    check(story, device, autocast=torch.bfloat16)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resnet_under_autocast(layout, device):
    resnet = pytest.importorskip("torchvision.models.resnet")

    def story(run):
        model = run.place(resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 10)).to(memory_format=layout)
        with run.autocast():
            logits = run.compile(model)(run.randn(8, 3, 64, 64).to(memory_format=layout))
            loss = F.cross_entropy(logits, run.randint(10, 8))
        loss.backward()
        return logits, loss, dict(model.named_buffers()), named_gradients(model)

    check(story, device, autocast=torch.bfloat16)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_whole_step_under_autocast(mode, device):
    def story(run):
        model = run.place(encoder_layer())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            optimizer.zero_grad()
            with run.autocast():
                loss = F.mse_loss(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        step = run.compile(step)
        return [step(run.randn(4, 33, 64), run.randn(4, 33, 64)) for _ in range(3)], named_gradients(model)

    check(story, device, autocast=torch.bfloat16, mode=mode, replays=int(mode != "default"))


def test_a_branch_that_only_raises(device):
    def checked(x):
        if x.isnan().any():
            raise ValueError("not a number")
        return x.exp()

    check(lambda run: run.compile(checked)(run.randn(4, 8)), device)


def test_float16_with_a_gradient_scaler(device):
    def story(run):
        model = run.place(encoder_layer())
        compiled, optimizer = run.compile(model), torch.optim.SGD(model.parameters(), 0.1)
        scaler, losses = torch.amp.GradScaler(device.type, 1024.0), []
        for _ in range(3):
            optimizer.zero_grad()
            with run.autocast():
                losses.append(F.mse_loss(compiled(run.randn(4, 33, 64)), run.randn(4, 33, 64)))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        return losses, named_gradients(model)

    check(story, device, autocast=torch.float16)


def test_a_large_linear_layer_with_its_cross_entropy(device):
    def story(run):
        inputs = run.leaf(1024, 64), (run.randn(8200, 64) / 8).requires_grad_()
        loss = run.compile(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels))(
            *inputs, run.randint(8200, 1024)
        )
        return loss, run.gradients([loss], inputs)

    check(story, device)


def test_a_checkpoint(device):
    def story(run):
        model, x = run.place(encoder_layer()), run.leaf(4, 33, 64)
        with run.autocast():
            output = run.compile(lambda x: checkpoint(model, x, use_reentrant=False))(x)
        return output, run.gradients([output], [x, *model.parameters()])

    check(story, device, autocast=torch.bfloat16)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind, device):
    def story(run):
        model, x = run.place(kind(16, 32)), run.leaf(5, 2, 16)
        output, state = run.compile(model)(x)
        return output, state, run.gradients([output], [x, *model.parameters()])

    check(story, device)


OPTIMIZERS = {
    "SGD with momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "AdamW": torch.optim.AdamW,
    "AdamW, one tensor at a time": functools.partial(torch.optim.AdamW, foreach=False),
    "AdamW, capturable": functools.partial(torch.optim.AdamW, capturable=True),
    "AdamW, fused": functools.partial(torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_clipping_and_a_schedule(name, device):
    if name.endswith(("capturable", "fused")) and device.type != "cuda":
        pytest.skip("needs a GPU")

    def story(run):
        parameters = [nn.Parameter(run.randn(*shape)) for shape in [(33, 65), (65,), (8, 4, 3, 3), (1,)]]
        optimizer = OPTIMIZERS[name](parameters, lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @run.compile
        def update():
            norm = nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            return norm

        def prepare():
            for parameter in parameters:
                parameter.grad = run.randn(*parameter.shape)

        norms = []
        for _ in range(4):
            prepare()
            norms.append(update())
            schedule.step()
        prepare()
        with run.without_waits():
            norms.append(update())
        return norms, parameters, optimizer.state_dict()["state"]

    # torch keeps compilers out of a fused step on a GPU.
    check(story, device, graphs=None, breaks=None if "fused" in name else 0)
    assert pycompile.stats().graphs <= 3
