import pytest
import torch

from fnrl import MBPO, random
from fnrl.algorithms.common.dynamics import choose_elites, model_step, weight_penalty
from fnrl.algorithms.mbpo import new_model, rollout_count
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


def test_the_penalty_rises_over_the_matrices_and_spares_the_biases():
    model = new_model(MBPO(model_hidden=(1, 1), model_nets=2, model_elites=1), random.key(0), 1, 1)
    for weight in model.nets.params.weights.values():
        weight.fill_(2.0)
    assert weight_penalty(model.nets.params) == 2 * (0.25 * 2 + 0.625 * 1 + 5) * 2**2 / 2


@pytest.mark.parametrize(("decay", "after"), [(None, 1.0), (1e-4, 0.9)])
def test_decay_shrinks_a_weight_that_the_rows_say_nothing_about(decay, after):
    model, zero = constant_model([[0.0] * 5], [0]), torch.zeros(1, 1)
    model.nets.params.weights["0.weight"].fill_(1.0)
    rows = Transition(zero, zero, zero[0], zero, zero[0] > 0, zero[0] > 0, {})
    settings = MBPO(model_lr=0.1, model_weight_decay=decay).setting_tensors()

    model, _ = model_step(model, zero.long(), Ring(rows, torch.tensor(1)), settings, Static(False))

    weights = model.nets.params.weights["0.weight"].flatten().tolist()
    assert weights == pytest.approx([after] * 10, abs=1e-4)


def test_long_rollouts_are_fewer_if_the_buffer_is_to_hold_several_fits():
    algo = MBPO(model_rollouts=80, model_buffer_size=400, model_buffer_fits=4)
    assert [rollout_count(algo, length) for length in (1, 2, 7, 500)] == [80, 50, 14, 1]
    assert rollout_count(algo.replace(model_buffer_fits=None), 7) == 80
