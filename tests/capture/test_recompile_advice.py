import pytest
import torch
from helpers import assert_same

import pycompile
from pycompile.errors import CompileError

X = torch.ones(4, 3)


def scaled(x, factor=2, **unused):
    return x * factor if x.shape[0] < 100 else x


def repeated(x, count):
    return sum([x] * count)


def summed(tensors):
    return sum(tensors)


# The calls that warm up, the call that misses, and what the message must say.
CAUSES = {
    "size": (scaled, [(X,)], (X[:2],), r"x.size\(0\) is 4: it is 2. It is symbolic from now on"),
    "size of one": (scaled, [(X,), (X[:2],)], (X[:1],), "0 and 1 always"),
    "branch": (scaled, [(X,), (X[:2],)], (torch.ones(200, 3),), r"size\(x\)\[0\].*with 200. The code branches"),
    "dtype": (scaled, [(X,)], (X.double(),), "x.dtype is torch.float32: it is torch.float64. Each dtype"),
    "strides": (scaled, [(X,)], (torch.ones(3, 4).T,), r"contiguous\(\)"),
    "number": (scaled, [(X, 2)], (X, 3), "factor == 2: it is 3. It is symbolic from now on"),
    "number that Python needs": (repeated, [(X, 2), (X, 3)], (X, 4), "needs its value"),
    "type": (scaled, [(X, 2)], (X, X), "factor"),
    "length": (summed, [([X, X],)], ([X, X, X],), r"len\(tensors\) == 2. Loops are unrolled"),
    "nearest variant": (scaled, [(X, 2), (X.double(), 2)], (X, 3), "factor == 2"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_advice_fits_the_cause(cause):
    function, warm_up, missing, words = CAUSES[cause]
    compiled = pycompile.compile(function, backend="eager")
    for args in warm_up:
        assert_same(compiled(*args), function(*args))
    with pycompile.set_stance("fail_on_recompile"), pytest.raises(CompileError, match=words):
        compiled(*missing)


def test_the_advice_names_a_setting_or_an_attribute():
    model = pycompile.compile(torch.nn.Sequential(torch.nn.Dropout(0.0)), backend="eager")
    model(X)
    with pycompile.set_stance("fail_on_recompile"):
        with torch.no_grad(), pytest.raises(CompileError, match=r"is_grad_enabled.*Each setting of torch"):
            model(X)
        with pytest.raises(CompileError, match=r"\.training == True. Each value"):
            model.eval()(X)
