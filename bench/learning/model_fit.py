"""How well MBPO's model predicts Hopper, for several ways to fit it.

    python -m bench.learning.model_fit [VARIANT ...]

The rows are those of one SAC agent. A model is fitted after every 250 of them, as in training, and
is then tried on the next 250. Results go to `bench/results/model_fit.json`.
"""

import argparse
import json
import time

import torch

import fnrl
from bench.markdown import table
from bench.peers.protocol import ROOT
from fnrl.algorithms.common.dynamics import Dynamics, targets_of
from fnrl.algorithms.mbpo import new_model
from fnrl.core.tree import stack, take
from fnrl.data.replay import Ring, append, empty_rings
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager
from fnrl.experiment.policy import Policy
from fnrl.experiment.store.replay_files import read_rows
from fnrl.training.model_based.fitting import fit_model

RESULTS = ROOT / "bench" / "results" / "model_fit.json"
ROWS, FIRST, INTERVAL = 25_000, 5_000, 250
FEATURES, ACTIONS = 11, 3
COLLECTOR = fnrl.SAC(
    hidden=(128, 128), batch_size=128, learning_starts=FIRST, gradient_steps=4, target_entropy=-1
)
BASE = fnrl.MBPO(model_nets=2, model_elites=2, model_batches=25)
BEST = BASE.replace(model_keep_best=True)
VARIANTS = {
    "raw targets": BASE,
    "standardised": BASE,
    "best weights": BEST,
    "best weights, decay": BEST.replace(model_weight_decay=1e-4),
    "best weights, decay, beta": BEST.replace(model_weight_decay=1e-4, model_beta=0.5),
}


def empty_replay() -> Ring:
    obs, flag = torch.zeros(FEATURES), torch.tensor(False)
    row = fnrl.Transition(obs, torch.zeros(ACTIONS), obs[0], obs, flag, flag, {})
    return empty_rings(row, 1, ROWS, torch.device("cpu"))


def collected(seed: int) -> tuple[fnrl.Transition, Policy]:
    """A SAC agent's rows, oldest first, and its final policy."""
    directory = ROOT / "runs" / "bench" / "model-fit" / f"seed-{seed}"
    run = fnrl.train(COLLECTOR, "Hopper-v5", steps=ROWS, seeds=[seed], dir=directory, workers=1)
    replay = empty_replay()
    for path in directory.glob("shards/*/rows*.safetensors"):
        read_rows(path, replay)
    return take(replay.rows, 0), run.members[0].policy()


def errors(model: Dynamics, rows: fnrl.Transition) -> torch.Tensor:
    """The mean's error and the noise, in each output's deviations; and the noise in height."""
    mean, log_variance, _ = model.predict(rows.obs, rows.action)
    target = targets_of(rows)
    noise = (log_variance / 2).exp()
    error = ((mean - target).abs() / target.std(0)).mean()
    return torch.stack([error, (noise / target.std(0)).mean(), noise[..., 1].mean()])


def measure(name: str, rows: fnrl.Transition) -> dict[str, float]:
    algo, call, replay, key = VARIANTS[name], make_call(True), empty_replay(), fnrl.random.key(0)
    model = new_model(algo, key, FEATURES, ACTIONS)
    model = model._replace(fits_targets=torch.tensor(name != "raw targets"))
    model, settings = stack([(model, algo.setting_tensors())])
    found, epochs, began = [], [], time.process_time()
    for end in range(FIRST, ROWS, INTERVAL):
        new = stack([take(rows, slice(int(replay.added), end))])
        replay, _ = Eager().step(append, replay, new)
        keys, weights = fnrl.random.fold_in(key, end)[None], torch.ones(1, end)
        model, metrics = fit_model(algo, call, model, replay, weights, settings, keys, False)
        found.append(errors(take(model, 0), take(rows, slice(end, end + INTERVAL))))
        epochs.append(metrics["model_epochs"].item())
    later = torch.stack(found[len(found) // 2 :]).mean(0).tolist()
    return dict(zip(("error", "noise", "noise in height"), later, strict=True)) | {
        "steps a fit": algo.model_batches * sum(epochs) / len(epochs),
        "seconds": time.process_time() - began,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help="; ".join(VARIANTS))
    torch.set_num_threads(1)
    rows, _ = collected(seed=0)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in parser.parse_args().variants or VARIANTS:
        results[name] = {key: float(f"{x:.3g}") for key, x in measure(name, rows).items()}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    cells = ((name, *(f"{x:g}" for x in result.values())) for name, result in results.items())
    print(table(("Variant", *next(iter(results.values()))), cells))


if __name__ == "__main__":
    main()
