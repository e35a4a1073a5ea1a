"""What to tell someone who gives a setting a name that it has elsewhere."""

from collections.abc import Collection

from fnrl.core.errors import FnrlError, unknown

# Stable-Baselines3's names, each with the settings that may take its place.
COUNTERPARTS = {
    "action_noise": ("exploration", "exploration_noise"),
    "activation_fn": ("activation",),
    "cg_damping": ("damping",),
    "cg_max_steps": ("cg_iters",),
    "clip_range": ("clip",),
    "clip_range_vf": ("value_clip",),
    "ent_coef": ("entropy_coef", "alpha"),
    "exploration_final_eps": ("epsilon_end",),
    "exploration_fraction": ("epsilon_fraction",),
    "exploration_initial_eps": ("epsilon_start",),
    "features_extractor_class": ("encoder", "actor_network", "critic_network"),
    "gae_lambda": ("lam",),
    "learning_rate": ("lr",),
    "line_search_max_iter": ("max_backtracks",),
    "line_search_shrinking_factor": ("backtrack_coef",),
    "n_critic_updates": ("critic_iters",),
    "n_envs": ("num_envs",),
    "n_epochs": ("epochs",),
    "n_steps": ("rollout_steps",),
    "net_arch": ("hidden",),
    "norm_obs": ("normalize_obs",),
    "norm_reward": ("normalize_reward",),
    "policy_kwargs": ("hidden", "activation"),
    "target_kl": ("max_kl",),
    "target_policy_noise": ("target_noise",),
    "target_update_interval": ("target_interval",),
    "vf_coef": ("value_coef",),
}
TRAIN_ARGUMENTS = {
    "device": "device",
    "seed": "seeds",
    "seeds": "seeds",
    "steps": "steps",
    "total_timesteps": "steps",
}


def unknown_setting(name: str, valid: Collection[str], owner: str = "") -> FnrlError:
    """The error for a setting that `owner` lacks, with the name that it has here if it has one."""
    kind = f"{owner} setting".lstrip()
    if ours := [each for each in COUNTERPARTS.get(name, ()) if each in valid]:
        error = FnrlError(f"unknown {kind} {name!r}; use {' and '.join(map(repr, ours))}")
    elif argument := TRAIN_ARGUMENTS.get(name):
        error = FnrlError(f"{name} is not a {kind}; give fnrl.train {argument}=, or --{argument}")
    else:
        declaring = f"; a loss declares a setting as a keyword-only float: (..., *, {name}=0.5)"
        error = unknown(kind, name, valid, declaring)
    vars(error)["unknown_setting"] = name  # for the command line, which may have such a flag
    return error
