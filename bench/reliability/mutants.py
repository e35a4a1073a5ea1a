"""Plants classic mistakes in a copy of the project, one at a time, and runs tests.

    python -m bench.reliability.mutants [maths] [parts] [memory] [compiler] [tracing]

It prints the first test that catches each. The exit status is 1 if any survives.
"""
# ruff: noqa: E501

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.peers.protocol import ROOT

TESTS = (
    "tests/test_reference.py tests/data tests/optim tests/kernels tests/training tests/algorithms"
)

# For each file under fnrl/: the mistake, the right text, and the wrong text.
MISTAKES = {
    "kernels/targets.py": [
        ("max for min in the twin value", "torch.minimum(", "torch.maximum("),
        ("a lost detach", "return stop_gradient(", "return ("),
        ("a target that bootstraps on termination", "where(terminated,", "where(terminated & False,"),
        ("the entropy bonus negated", "value - temperature", "value + temperature"),
    ],
    "kernels/returns.py": [
        ("returns that bootstrap on termination", "torch.where(terminated, 0.0, next_value)", "next_value"),
        ("truncation treated as termination", "where(terminated,", "where(terminated | truncated,"),
        ("GAE that runs on into the next episode", "~(terminated | truncated)", "~terminated"),
        ("the unbiased deviation of advantages", "centred.square().mean().sqrt()", "centred.std()"),
    ],
    "data/frames.py": [
        ("a reset taken for the next step", "(last != NO_FRAME) & (ring.rows[last % ring.capacity] == obs).all(-1)", "last != NO_FRAME"),
    ],
    "algorithms/common/kept_values.py": [
        ("a truncated step valued at the reset", "rollout.truncated[:-1], at_cuts", "rollout.terminated[:-1], at_cuts"),
    ],
    "training/frame_rings.py": [
        ("frames overwritten while replay needs them", "0 if needed + coming <= ring.capacity else when_full", "0"),
    ],
    "kernels/losses.py": [
        ("max for min in PPO's loss", "-torch.minimum(", "-torch.maximum("),
        ("[B] against [B, 1] in the squared error", "prediction - target\n", "prediction[:, None] - target\n"),
        ("optimistic value clipping", ".abs() > (value", ".abs() < (value"),
    ],
    "kernels/distributions.py": [
        ("no tanh correction", " - log_slope.sum(-1)", ""),
        ("the log-std used as the deviation", "self.mean + self.log_std.exp()", "self.mean + self.log_std"),
        ("normal noise for a categorical", "random.gumbel if", "random.normal if"),
    ],
    "kernels/exploration.py": [
        ("unclipped target noise", "(std * normal).clamp(-limit, limit)", "std * normal"),
        ("epsilon-greedy reversed", "uniform < epsilon, other", "uniform > epsilon, other"),
    ],
    "kernels/trust_region.py": [
        ("no damping", " + damping * vector", ""),
        ("a trust region without its 2", "2 * max_kl, curvature", "max_kl, curvature"),
    ],
    "kernels/divergences.py": [
        ("a detached next value in the dual", "0.0, next_q)", "0.0, next_q.detach())"),
        ("negative importance weights", "(1 + residual).relu()", "1 + residual"),
    ],
    "optim/polyak.py": [("swapped tau", "keep * old + tau * new", "tau * old + keep * new")],
    "optim/adam.py": [("no bias correction", " / _correction(b1, t)", "")],
    "optim/clipping.py": [("clipping that scales small gradients up", ".clamp(max=1.0)", "")],
    "algorithms/ppo.py": [
        ("an inverted ratio", '= policy.log_prob(stored["sample"]) - stored["log_prob"]', '= stored["log_prob"] - policy.log_prob(stored["sample"])'),
    ],
    "algorithms/sac.py": [
        ("the temperature moving the wrong way", 'entropy - state.settings["target_entropy"]', 'state.settings["target_entropy"] - entropy'),
        ("online critics in SAC's target", "target_qs(state, state.targets,", "target_qs(state, networks(state.critics),"),
    ],
    "algorithms/ddpg.py": [
        ("online critics in DDPG's target", "target_qs(state, state.targets,", "target_qs(state, networks(state.critics),"),
        ("no policy delay", "% self.policy_delay == 0", ">= 0"),
    ],
    "data/replay.py": [("sampling unwritten rows", "(batch_size,), self.size)", "(batch_size,), self.capacity)")],
    "data/normalizers.py": [("next_obs left raw", "self.normalize_obs(batch.next_obs)", "batch.next_obs")],
    "training/collectors.py": [
        ("the reset observation stored as next_obs", "Transition(obs, action, reward, next_obs, terminated, truncated, extras)\n        return Coll", "Transition(obs, action, reward, after.obs, terminated, truncated, extras)\n        return Coll"),
    ],
}  # fmt: skip

PARTS = [
    "tests/optim",
    "tests/data/test_samplers.py",
    "tests/nets/test_modes.py",
    "tests/algorithms/test_critic_ensemble.py",
    "tests/algorithms/test_extra_loss.py",
    "tests/algorithms/test_learning.py",
    "tests/algorithms/test_ppo.py",
    "tests/training/test_interventions.py",
    "tests/training/test_sampling.py",
]
PART_MISTAKES = {
    "optim/learner.py": [
        ("weight decay that ignores the rate", "keep = 1 - lr * values", "keep = 1 - values"),
        ("batch statistics that never move", "else _less(p, g) for", "else p for"),
        ("an optimiser that keeps its first settings", "state.settings | optimizer_settings(optimizer, settings)", "state.settings"),
    ],
    "algorithms/learning.py": [
        ("a network that is not clipped or decayed", "if nets_in(learner.params):", "if False:"),
        ("a temperature that is clipped and decayed", "if nets_in(learner.params):", "if True:"),
        ("one Dropout mask for two steps that share a key", 'f"layers of {first}"', '"layers"'),
    ],
    "algorithms/ddpg.py": [
        ("an extra loss left out of the actor's step", 'loss + extra, metrics | {"actor_loss"', 'loss, metrics | {"actor_loss"'),
    ],
    "algorithms/dqn.py": [
        ("the best of each of a head's outputs", "if self.double or self.critic_head.shape:", "if self.double:"),
    ],
    "algorithms/ppo.py": [
        ("the same Dropout mask at every step", "(len(rows),))", "(1,)).repeat(len(rows))"),
        ("a noisy policy's ratio against the acting mode", "if noisy_weights:", "if False:"),
    ],
    "algorithms/common/noisy_policies.py": [
        ("a noisy policy's ratio against another mask", 'layers_key(key, "actor")', "key"),
        ("a noisy policy's ratio against its latest weights", "net.weights | first", "net.weights"),
    ],
    "optim/optimizers.py": [
        ("RMSprop's epsilon under the root", "(safe_sqrt(v) + rmsprop_eps)", "(v + rmsprop_eps).sqrt()"),
        ("damped momentum", "momentum * b + g, state", "momentum * b + (1 - momentum) * g, state"),
    ],
    "algorithms/common/critics.py": [
        ("always the same subset of critics", "order[: self", "order.sort().values[: self"),
        ("an actor that climbs a head's first output", "self.critic_head.value(critic(seen, action))", "critic(seen, action).reshape(len(seen), -1)[:, 0]"),
        ("a head's loss passed over", " head.loss,", " CriticHead().loss,"),
    ],
    "algorithms/common/sampled_rows.py": [
        ("an n-step return bootstrapped with one gamma", "batch.extras.get(DISCOUNT, gamma) if", "gamma if"),
    ],
    "data/samplers/n_step.py": [
        ("a window that runs past a truncation", "rows.terminated | rows.truncated | is_latest", "rows.terminated | is_latest"),
        ("a window across the ring's seam", "rows.truncated | is_latest", "rows.truncated"),
        ("a window that mixes environments", "number + replay.num_envs * torch.arange", "number + torch.arange"),
    ],
    "data/samplers/priorities.py": [
        ("importance weights upside down", "), -beta)", "), beta)"),
        ("priorities from the signed error", "td_error.abs() + FLOOR", "td_error.relu() + FLOOR"),
    ],
    "data/samplers/hindsight.py": [
        ("a new goal with the old reward", "torch.where(inside[0], reward, batch.reward)", "batch.reward"),
        ("a goal from a later episode", " & (state.rows[replay.place(later)] >= further)", ""),
        ("the old goal left in next_obs", "next_obs=aimed(batch.next_obs)", "next_obs=batch.next_obs"),
    ],
    "training/interventions.py": [
        ("the same key at each intervention", '"intervention"), steps)', '"intervention"), 0)'),
    ],
}  # fmt: skip
MEMORY = [f"tests/algorithms/test_{name}.py" for name in ("structured_actions", "memory", "masks")]
MEMORY_MISTAKES = {
    "nets/cells.py": [("memory not reset in the update", "torch.where(row[1][:, None], 0.0, memory)", "memory")],
    "algorithms/common/memory.py": [
        ("memory kept over a truncation", "(batch.terminated | batch.truncated)", "batch.terminated"),
        ("sequences that start from blank memory", "[: index.shape[1]]", "[: index.shape[1]] * 0"),
        ("a truncated step valued with stale memory", "NEXT: after.critic", "NEXT: before.critic"),
    ],
    "algorithms/ppo.py": [
        ("the mask forgotten in the update", "        past = memory.sequences(", "        if mask := getattr(getattr(before.actor.params.architecture, 'body', None), 'mask', None):\n            batch = batch._replace(obs=torch.cat([batch.obs[:, : mask.start], torch.ones_like(mask.flags(batch.obs)), batch.obs[:, mask.start + mask.size :]], 1))\n        past = memory.sequences("),
    ],
    "algorithms/dqn.py": [("exploration that ignores the mask", "values != -torch.inf, uniform", "values == values, uniform")],
    "kernels/distributions.py": [
        ("an entropy that counts illegal actions", "torch.where(log_p == -math.inf, 0.0, values)", "values"),
        ("the mean of a joint action's parts", "term.sum(-1) for term in terms[:runs]", "term.mean(-1) for term in terms[:runs]"),
    ],
}  # fmt: skip

# The compilers' mistakes. Only the random programs may catch the CPU compiler's, except those in
# sparse products, which have tests of their own.
PROGRAMS = ["tests/engine/cpu", "-k", "random_program or sparse_products"]
COMPILER_MISTAKES = {
    "engine/cpu/memory.py": [
        ("a carry overwritten before it is read", "when < time\n", "True\n"),
        ("scratch memory reused too early", "block[2] >= time", "block[2] > time"),
    ],
    "engine/cpu/layout.py": [("a scan's step treated as fixed", "self.varying for view in node.operands", "self.varying for view in node.operands[:1]")],
    "engine/cpu/schedule.py": [("a loop fused with one that it reads out of step", "return whole and all(", "return all(")],
    "engine/cpu/storages.py": [("a write through a view that loses the rest", "Piece(target, content), Piece(place, value)", "Piece(place, value)")],
    "engine/cpu/nests.py": [("a scatter that overwrites in place of adding", "        if reducer:\n", "        if False:\n")],
    "engine/cpu/include/reduce.h": [("a sum that takes in the lanes past its row", "if constexpr (N < L)", "if constexpr (false)")],
    "engine/cpu/include/matmul.h": [("a product that leaves out its last columns", "if constexpr (REST > 0)", "if constexpr (false)")],
    "engine/cpu/include/sparse.h": [
        ("zeros that hide an infinity", "bits[d][r] | forced", "bits[d][r]"),
        ("a row's last entries skipped", "EACH(v, 8) {\n            const auto kept", "EACH(v, 7) {\n            const auto kept"),
        ("a column's last entries skipped", "int k = 31;", "int k = 30;"),
    ],
    "engine/cpu/include/driver.h": [
        ("a mask that is ignored", "if (masked && ", "if (false && "),
        ("aliased carries written in place", "if (shared > 1)", "if (false)"),
    ],
}  # fmt: skip
CALLS = ["tests/engine/test_calls.py", "-k", "shifts or forward_mode"]
TRACING_MISTAKES = {
    "engine/watcher.py": [
        ("lazy zero tangents left to the tracers", "if func is LAZY_ZEROS", "if False"),
        ("a zero tangent times infinity", "if self._zeros and any(", "if False and any("),
    ],
    "engine/inductor_repairs.py": [("a shifted carry's copy deleted", "if base_of(write.args[1]) in overwritten", "if False")],
}  # fmt: skip
EAGER = ["-m", "not compiled and not slow and not gpu"]
SUITES = {
    "maths": (MISTAKES, [*EAGER, *TESTS.split()]),
    "parts": (PART_MISTAKES, [*EAGER, *PARTS]),
    "memory": (MEMORY_MISTAKES, [*EAGER, *MEMORY]),
    "compiler": (COMPILER_MISTAKES, PROGRAMS),
    "tracing": (TRACING_MISTAKES, CALLS),
}


def first_failure(copy: Path, tests: list[str]) -> str | None:
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=no", *tests]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=False)
    if done.returncode < 0:
        return f"the tests crashed with signal {-done.returncode}"
    failed = re.findall(r"^FAILED (\S+)", done.stdout, re.MULTILINE)
    if done.returncode and not failed:
        raise RuntimeError(f"the tests did not run:\n{done.stdout}")
    return failed[0] if failed else None


def catches(copy: Path, suite: str) -> Iterator[bool]:
    """Whether each of the suite's mistakes is caught."""
    mistakes_by_file, tests = SUITES[suite]
    if failure := first_failure(copy, tests):
        raise RuntimeError(f"{failure} fails with no mistake planted")
    for file, mistakes in mistakes_by_file.items():
        path = copy / "fnrl" / file
        source = path.read_text()
        for name, right, wrong in mistakes:
            if source.count(right) != 1:
                raise RuntimeError(f"{file} must hold {right!r} exactly once")
            path.write_text(source.replace(right, wrong))
            failure = first_failure(copy, tests)
            print(f"{name}: {failure or 'SURVIVED'}", flush=True)
            yield failure is not None
        path.write_text(source)


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        copy, ignore = Path(directory), shutil.ignore_patterns("__pycache__")
        for name in ("fnrl", "tests", "bench", "docs"):
            shutil.copytree(ROOT / name, copy / name, ignore=ignore)
        shutil.copy(ROOT / "pyproject.toml", copy)
        caught = [each for suite in sys.argv[1:] or SUITES for each in catches(copy, suite)]
    print(f"{sum(caught)} of {len(caught)} mistakes were caught")
    return int(not all(caught))


if __name__ == "__main__":
    sys.exit(main())
