import pytest
import torch

from fnrl import MBPO, random
from fnrl.algorithms.common.dynamics import choose_elites, model_step
from fnrl.algorithms.mbpo import new_model
from fnrl.core.tree import Static
from fnrl.data.replay import Ring
from fnrl.data.transition import Transition


def constant_model(outputs, elites):
    """Net `i` always gives `outputs[i]`: reward, change, two log-variances, termination's logit."""
    algo = MBPO(model_hidden=(), model_nets=len(outputs), model_elites=len(elites))
    model = new_model(algo, random.key(0), 1, 1)
    model.nets.params.weights["0.weight"].zero_()
    model.nets.params.weights["0.bias"].copy_(torch.tensor(outputs))
    return model._replace(elites=torch.tensor(elites))


def test_each_row_samples_the_gaussian_of_one_random_elite():
    outputs = [[10.0, 20, -4, -6, -50], [99, 99, 0, 0, 0], [-10, -20, -4, -6, 50]]
    model, obs = constant_model(outputs, [2, 0]), torch.ones(4000, 1)
    reward, next_obs, ended = model.sample(obs, obs, random.key(1))

    sign = reward.sign()
    assert sign.mean().abs() < 0.06
    assert torch.equal(ended, sign < 0)
    assert (reward - 10 * sign).std() == pytest.approx(torch.e**-2, rel=0.05)
    assert (next_obs[:, 0] - 1 - 20 * sign).square().mean() == pytest.approx(torch.e**-6, rel=0.1)


def test_elites_are_the_nets_with_the_least_squared_error():
    loss, error = [0.0, 9, 9, 0], [4.0, 1, 3, 5]
    model = new_model(MBPO(model_hidden=(), model_nets=4, model_elites=2), random.key(0), 1, 1)
    model, metrics = choose_elites(model, torch.tensor([loss, error]), torch.tensor(3))
    assert model.elites.tolist() == [1, 2]
    assert metrics["model_error"] == 2


@pytest.mark.parametrize("learn_ending", [False, True])
def test_each_net_steps_towards_its_own_rows(learn_ending):
    model, sign = constant_model([[0.0] * 5] * 2, [0]), torch.tensor([1.0, -1.0])
    obs = torch.full((2, 1), 5.0)
    rows = Transition(obs, obs, sign, obs - sign[:, None], sign > 0, sign > 0, {})
    index, settings = torch.tensor([[0], [1]]), MBPO(model_lr=0.1).setting_tensors()

    model, _ = model_step(model, index, Ring(rows, torch.tensor(2)), settings, Static(learn_ending))

    reward, change, _, _, ending = model.nets.params.weights["0.bias"].T
    torch.testing.assert_close(reward, 0.1 * sign)
    torch.testing.assert_close(change, -0.1 * sign)
    torch.testing.assert_close(ending, 0.1 * sign * learn_ending)
