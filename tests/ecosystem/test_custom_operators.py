import pytest
import torch
from helpers import check_story, leaf

calls = []


@torch.library.custom_op("tested::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    calls.append("double")
    if x.isnan().any():
        raise ValueError("not a number")
    return x * 2


@torch.library.custom_op("tested::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    calls.append("count")
    counter += 1


double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize("fault", [None, "index", "operator"])
@pytest.mark.parametrize("after_a_break", [False, True])
def test_each_runs_once_whatever_fails_later(fault, after_a_break):
    def story(compile):
        log, counter, x = [], torch.zeros(2), leaf(4)

        @compile
        def program(x, index, *rest, shift):
            if after_a_break:
                print(end="")
            count(counter)
            double(x)
            log.append("before")
            try:
                return double(x.sin() + shift)[index] + counter
            except (IndexError, ValueError) as error:
                log.append(type(error).__name__)
                return double(x)

        calls.clear()
        index, shift = (
            torch.tensor([1, 9 if fault == "index" else 2]),
            torch.tensor(torch.nan if fault == "operator" else 1.0),
        )
        result = program(x, index, shift=shift)
        return result, torch.autograd.grad(result.sum(), x), counter, log, list(calls)

    check_story(story, graphs=1, breaks=int(after_a_break))
