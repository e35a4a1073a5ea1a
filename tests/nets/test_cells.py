import pytest
import torch
from torch import nn

from fnrl import FnrlError, parts, random
from fnrl.nets.cells import unrolled
from fnrl.nets.module_cells import users_cell

pytestmark = pytest.mark.usefixtures("float64")


def torchs_step(module, x, memory):
    if isinstance(module, nn.LSTMCell):
        return torch.cat(module(x, memory.chunk(2, 1)), 1)
    return module(x, memory)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: parts.GRU(3, 5), nn.GRUCell),
        (lambda: parts.LSTM(3, 5), nn.LSTMCell),
        *((lambda k=k: users_cell(k, 3, 5), k) for k in (nn.GRUCell, nn.LSTMCell, nn.RNNCell)),
    ],
)
def test_a_cell_equals_torchs_in_value_and_gradient(make, kind):
    net, module = parts.Net.init(make(), random.key(0)), kind(3, 5)
    short = {name: name.rpartition(".")[2] for name in net.weights}
    module.load_state_dict({short[name]: x for name, x in net.weights.items()})
    xs, first = torch.randn(6, 2, 3), torch.randn(2, net.architecture.memory_size)
    ended = torch.zeros(6, 2, dtype=torch.bool)
    ended[2, 0] = True

    memory, outputs = first, []
    for x, ends in zip(xs, ended, strict=True):
        outputs.append((memory := torchs_step(module, x, memory))[:, :5])
        memory = memory * ~ends[:, None]
    (expected := torch.stack(outputs).sin().sum()).backward()

    grads, value, _ = parts.gradient(lambda n: (unrolled(n, first, xs, ended).sin().sum(), ()), net)
    torch.testing.assert_close(net(xs[0], first), torchs_step(module, xs[0], first))
    torch.testing.assert_close(value, expected, rtol=0, atol=1e-12)
    for name, grad in grads.weights.items():
        torch.testing.assert_close(grad, module.get_parameter(short[name]).grad, rtol=0, atol=1e-12)


class Noisy(nn.GRUCell):
    def forward(self, x, memory):
        return super().forward(nn.functional.dropout(x, 0.5, self.training), memory)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (nn.GRU, "a cell such as nn.GRUCell"),
        (nn.Linear, "gives the next memory"),
        (nn.GRUCell(3, 5), "built already"),
        (Noisy, "Noisy cannot run inside a cell"),
    ],
)
def test_what_is_no_cell_is_refused(factory, message):
    with pytest.raises(FnrlError, match=message):
        users_cell(factory, 3, 5)
