"""What the float32 GEMM does not take: few channels, volumes, stencils and float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from forcing import forced
from helpers import assert_compiled, check, compare, leaf

import pycompile

# The shapes of the image and of the weights, and the options.
CASES = {
    "volume": (F.conv3d, (2, 3, 5, 9, 11), (11, 3, 3, 3, 2), dict(padding=(1, 0, 2))),
    "strided groups": (
        F.conv2d,
        (2, 6, 13, 21),
        (9, 2, 3, 5),
        dict(stride=(2, 3), dilation=(2, 1), padding=3, groups=3),
    ),
    "transposed": (F.conv_transpose2d, (1, 4, 7, 9), (4, 1, 4, 2), dict(stride=(2, 3), padding=(1, 0), groups=2)),
    "long line": (F.conv1d, (1, 150, 3301), (2, 150, 3), {}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CASES)
def test_direct_convolutions_and_their_gradients(each_host, name, dtype):
    function, image, weight, options = CASES[name]
    x, weight = [(torch.randint(-3, 4, shape).to(dtype)).requires_grad_() for shape in (image, weight)]
    with forced("direct") as launched:
        compiled = pycompile.compile(lambda x, weight: function(x, weight, **options), mode="max-autotune")
        results = [run(x, weight) for run in (compiled, functools.partial(function, **options))]
        seed = torch.randint_like(results[0], -3, 4)
        got, exact = [(result, *torch.autograd.grad(result, (x, weight), seed)) for result in results]
    assert all(map(torch.equal, got, exact))  # whole numbers have exact sums
    assert {*launched} == {"direct_convolution", "direct_weight_gradient"}
    assert_compiled()


def test_an_infinity_at_an_edge_reaches_only_the_gradients_of_the_taps_that_meet_it():
    x = torch.randn(1, 2, 9, 9, dtype=torch.float64)
    x[0, 0, 4, 0] = x[0, 1, 4, -1] = torch.inf
    weight = leaf(3, 2, 3, 3, dtype=torch.float64)
    got, want = [torch.autograd.grad(f(x, weight).sum(), weight)[0] for f in (pycompile.compile(F.conv2d), F.conv2d)]
    torch.testing.assert_close(got, want)
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stencil_fuses_with_its_neighbours(dtype, lowered):
    def diffuse(u, laplacian):
        return u + 0.1 * F.conv2d(u, laplacian, padding=1)

    laplacian = torch.randn(1, 1, 3, 3, dtype=dtype, requires_grad=False)
    x = torch.randn(1, 1, 37, 45, dtype=dtype)
    compiled = check(diffuse, x, laplacian, kernels=1)
    for size in (50, 3, 700):
        compare(diffuse, compiled, leaf(1, 1, size + 2, size, dtype=dtype), laplacian)
    assert_compiled(graphs=None)
    assert not lowered


@pytest.mark.parametrize("options", [dict(padding=1), dict(stride=(1, 2, 1), dilation=(2, 1, 1), padding=(3, 0, 1))])
def test_a_volume_of_many_channels_is_convolved_as_images(options, lowered):
    weight = (torch.randn(35, 33, 3, 3, 3) / 30).requires_grad_()
    check(lambda x, weight: F.conv3d(x, weight, **options), leaf(2, 33, 4, 6, 7), weight)
    assert lowered == {"Gemm in float32"}


def test_windows_that_tile_a_volume_are_rows_of_a_product(lowered):
    layer = torch.nn.Conv3d(3, 20, (2, 4, 5), (2, 4, 5))
    compiled = pycompile.compile(layer, dynamic=True)
    for shape in ((2, 3, 5, 17, 23), (5, 3, 8, 64, 41)):
        compare(layer, compiled, torch.randn(shape) / 8)
    assert_compiled()
    assert lowered == {"Gemm in float32"}


@pytest.mark.parametrize("way", [0, 1])
@pytest.mark.parametrize("sizes", [(101, 530, 77), (7, 3001, 5), (800, 9, 260)])
def test_float64_products_with_an_epilogue(each_host, way, sizes):
    def function(x, weight, bias):
        return (F.linear(x, weight, bias) / 50).tanh()

    rows, depth, columns = sizes
    inputs = [leaf(*shape, dtype=torch.float64) for shape in ((rows, depth), (columns, depth), (columns,))]
    with forced(way) as launched:
        compare(function, pycompile.compile(function, mode="max-autotune"), *inputs)
    assert {*launched} == {"double_gemm"}
    assert_compiled()


def test_distances_come_from_a_product():
    check(torch.cdist, torch.randn(90, 7, dtype=torch.float64), torch.randn(30, 7, dtype=torch.float64), fallbacks=0)
    check(torch.cdist, leaf(2, 40, 7), leaf(2, 30, 7), fallbacks=None)
    assert "aten._euclidean_dist.default" not in pycompile.stats().fallbacks
