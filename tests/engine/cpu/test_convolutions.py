"""Convolutions and pooling in the member loop, with their derivatives, against torch's own."""

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.nn import functional as F

from fnrl.engine.calls import make_call
from fnrl.engine.cpu import arena, convolutions
from fnrl.engine.eager import Eager
from fnrl.nets.scan import scan
from tests.engine.support import assert_cases_match_torch, normal, on_kernel, with_derivatives

pytestmark = pytest.mark.compiled
on_every_target = pytest.mark.usefixtures("target")

# The function, the shapes of its input and its weight, and its options.
LAYERS = {
    "plain": (F.conv2d, (3, 4, 10, 10), (16, 4, 3, 3), {}),
    "strided": (F.conv2d, (2, 17, 9, 12), (35, 17, 4, 3), {"stride": (2, 3)}),
    "padded": (F.conv2d, (5, 3, 4, 3), (5, 3, 3, 2), {"padding": (1, 3), "dilation": (2, 1)}),
    "groups": (F.conv2d, (2, 6, 6, 6), (27, 2, 2, 2), {"groups": 3, "stride": 2}),
    "depthwise": (F.conv2d, (2, 3, 5, 5), (6, 1, 3, 3), {"groups": 3, "padding": "same"}),
    "one of each": (F.conv2d, (1, 1, 3, 3), (1, 1, 3, 3), {}),
    "gaps": (F.conv2d, (2, 2, 7, 7), (3, 2, 1, 1), {"stride": 3}),
    "one axis": (F.conv1d, (3, 2, 31), (9, 2, 5), {"dilation": 3, "padding": 2}),
    "three axes": (F.conv3d, (2, 2, 4, 5, 3), (8, 2, 2, 3, 1), {"stride": (1, 2, 1)}),
    "transposed": (
        F.conv_transpose2d,
        (2, 4, 3, 5),
        (4, 5, 3, 2),
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2, "dilation": (1, 2)},
    ),
}


def with_gradients(name):
    function, _, _, options = LAYERS[name]

    def layer(x, w, bias):
        y = function(x, w, None, **options)
        return function(x, w, bias[: y.shape[1]], **options)

    def case(arguments):
        slopes = grad(lambda *own: layer(*own).sin().sum(), (0, 1, 2))(*arguments[name])
        return layer(*arguments[name]), slopes

    return case


def layer_arguments(names, dtype):
    shapes = {name: (*LAYERS[name][1:3], (40,)) for name in names}
    return {name: [normal(*s, dtype=dtype) / 2 for s in own] for name, own in shapes.items()}


@on_every_target
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-11)])
def test_layers_and_their_gradients(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(convolutions, "FEWEST_CHANNELS", 0)
    cases = {name: with_gradients(name) for name in LAYERS}
    arguments = layer_arguments(LAYERS, dtype)
    assert_cases_match_torch(cases, arguments, atol=tolerance, rtol=tolerance)


@on_every_target
def test_a_network_under_every_transform():
    def network(x, w):
        hidden = F.max_pool2d(F.conv2d(x.movedim(-1, 1), w, padding=1).relu_(), 2)
        flat = F.conv2d(hidden[:, :4], w.flip(2)).tanh().flatten(1)
        return flat @ w.view(-1, 16)[:32]

    cases = {
        "twice": lambda x, w: with_derivatives(lambda w: network(x, w))(w),
        "forward mode": lambda x, w: jvp(lambda w: network(x, w), (w,), (w.cos(),)),
        "stacked": lambda x, w: vmap(network, (None, 0))(x, torch.stack([w, -w])),
        "constant input": lambda x, w: network(torch.ones_like(x), w),
    }
    x, w = normal(9, 8, 6, 4, dtype=torch.float64), normal(16, 4, 3, 3, dtype=torch.float64)
    assert_cases_match_torch(cases, x, w / 6)


@on_every_target
def test_a_dense_layer_reads_images_in_either_order():
    """With 45 images it transposes its weight, and with 3 the images."""

    def slopes(rows, flat):
        def loss(x, kernel, dense):
            hidden = F.linear(flat(F.conv2d(x[:rows], kernel)).relu(), dense).relu()
            return (hidden @ dense[:, :3]).sin().sum()

        return grad(loss, (0, 1, 2))

    orders = {"last": lambda x: x.movedim(1, -1).flatten(1), "first": lambda x: x.flatten(1)}
    cases = {f"{name} {n}": slopes(n, flat) for name, flat in orders.items() for n in (3, 45)}
    arguments = normal(45, 2, 5, 4), normal(9, 2, 3, 3) / 4, normal(35, 54) / 7
    assert_cases_match_torch(cases, *arguments, atol=2e-4, rtol=2e-4)


@on_every_target
def test_pooling_and_its_gradients():
    pools = {
        "max": lambda x: F.max_pool2d(x, 2),
        "overlapping": lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2), ceil_mode=True),
        "max of one axis": lambda x: F.max_pool1d(x[0], 3, 2),
        "max of three": lambda x: F.max_pool3d(x, 2, 1),
        "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
        "average": lambda x: F.avg_pool2d(x, 2, 3),
        "with padding": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        "without padding": lambda x: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
        "divisor": lambda x: F.avg_pool3d(x, 2, divisor_override=3),
        "average of one axis": lambda x: F.avg_pool1d(x[0], 4, 1, 2),
        "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 11)),
        "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    }
    cases = {
        name: lambda x, f=f: (f(x), grad(lambda x: f(x).sin().sum())(x))
        for name, f in pools.items()
    }
    cases["indices"] = lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)
    cases["twice"] = with_derivatives(lambda x: F.avg_pool2d(F.max_pool2d(x, 2, 1), 2))
    ties = (2 * normal(2, 3, 7, 8, dtype=torch.float64)).round()
    assert_cases_match_torch(cases, ties)


def test_torch_computes_one_operation_of_a_compiled_phase(monkeypatch):
    parts, convolve = [], arena._convolve
    monkeypatch.setattr(arena, "_convolve", lambda *all: parts.append(all[0]) or convolve(*all))
    monkeypatch.setattr(convolutions, "MOST_WEIGHTS", 30)
    names = "depthwise", "strided", "one axis", "three axes", "transposed", "gaps"
    cases = {name: with_gradients(name) for name in names}
    assert_cases_match_torch(cases, layer_arguments(names, torch.float32), atol=2e-4, rtol=2e-4)
    assert set(parts) == set("xwy")
    parts.clear()
    on_kernel(with_gradients("gaps"), layer_arguments(["gaps"], torch.float32))
    assert not parts


def test_a_step_of_a_scan_may_call_torch():
    def smoothed(x, weight):
        return scan(lambda x, w: (F.conv2d(x, w, padding=1, groups=8).tanh(), ()), x, weight)[0]

    assert_cases_match_torch({"depthwise": smoothed}, normal(2, 8, 5, 5), normal(3, 8, 1, 3, 3) / 3)


def test_an_error_of_torchs_passes_through_the_compiled_code(monkeypatch):
    call, case = make_call(True), with_gradients("depthwise")
    arguments = layer_arguments(["depthwise"], torch.float32)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(arena, "_convolve", lambda *_: 1 / 0)
        call(case, arguments)
    torch.testing.assert_close(call(case, arguments), Eager()(case, arguments))


def test_one_build_serves_any_number_of_members():
    call, (x, w) = make_call(True), (normal(2, 4, 6, 6), normal(8, 4, 3, 3))
    two = call(F.conv2d, x, w)
    five = call(F.conv2d, *(each[[0, 1, 0, 1, 1]] for each in (x, w)))
    assert five[3].equal(two[1])
    assert [(c.backend, c.flops) for c in call.compilations] == [("kernel", 2 * 32 * 8 * 36)]


def test_an_operand_that_repeats_along_the_channels():
    cases = {
        "one filter": lambda x, w: F.conv2d(x, w[:1].expand_as(w)),
        "constant": lambda x, w: F.conv2d(x, torch.ones_like(w)),
        "transposed": lambda x, w: F.conv_transpose2d(x, w[:4, :1].expand(-1, 9, -1, -1)),
        "gradients of a sum": grad(lambda x, w: F.conv2d(x, w).sum(), (0, 1)),
        "gradients of a mean": grad(lambda x, w: F.conv2d(x, w).mean(1).sin().sum(), (0, 1)),
    }
    x, w = normal(2, 4, 6, 6, dtype=torch.float64), normal(9, 4, 3, 3, dtype=torch.float64)
    assert_cases_match_torch(cases, x, w)
