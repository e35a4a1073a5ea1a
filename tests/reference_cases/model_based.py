"""Replays the golden vectors of TOM. Each function takes a case and an `updater`."""

from fnrl import TOM
from fnrl.algorithms.tom import Occupancy, dual_residual, fit_discriminator
from fnrl.nets.heads import Scalar
from fnrl.nets.mlp import MLP
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from tests.reference_cases.support import assert_matches, sizes, transitions


def stored_network(case, name):
    weights = case["init"][name]
    return Learner.of(Net(weights, Scalar(MLP(sizes(weights), case["activation"]))))


def check_discriminator(case, updater):
    hyper = dict(case["hyper"])
    settings = TOM(discriminator_lr=hyper.pop("lr"), **hyper).setting_tensors()
    discriminator, update = stored_network(case, "discriminator"), updater(fit_discriminator)
    for step in case["steps"]:
        recent, replay = step["batch"]["recent"], step["batch"]["replay"]
        discriminator, metrics = update(
            discriminator, recent, replay, step["noise"]["mix"], settings
        )
        assert_matches(metrics["discriminator_loss"], step["expected"]["loss"])
        assert_matches(discriminator(replay), step["expected"]["disc_reward"])
    assert_matches(discriminator, case["final"]["discriminator"])


def check_smodice(case, updater):
    hyper = dict(case["hyper"])
    algo = TOM(dual_lr=hyper.pop("lr"), dual_weight_decay=hyper.pop("weight_decay"), **hyper)
    dual, settings = stored_network(case, "q"), algo.setting_tensors()
    update, residual_of = updater(Occupancy(algo).dual_step), updater(dual_residual)
    for step in case["steps"]:
        batch, expected = step["batch"], step["expected"]
        rows = transitions(batch | {"reward": batch["disc_reward"]})
        start = batch["init_obs"], batch["init_action"]
        dual, metrics = update(dual, rows, batch["next_action"], start, settings)
        residual = residual_of(dual.params, rows, batch["next_action"], settings)
        assert_matches(metrics["start_loss"], expected["init_loss"])
        assert_matches(metrics["conjugate_loss"], expected["conjugate_loss"])
        assert_matches(metrics["dual_loss"], expected["loss"])
        assert_matches(residual, expected["residual"])
        assert_matches(
            Occupancy(algo).weights(residual, settings["uniform_share"]), expected["weights"]
        )
    assert_matches(dual, case["final"]["q"])


CHECKS = {
    "tom_discriminator": check_discriminator,
    "smodice_chi": check_smodice,
    "smodice_kl": check_smodice,
}
