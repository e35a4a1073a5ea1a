"""Turns whatever a user passes as `env` into one checked description."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError, missing_extra, unknown
from fnrl.core.masks import MaskSpan
from fnrl.core.secrets import keep_out_of_messages
from fnrl.core.spaces import check_spaces, observation_size, one_line
from fnrl.core.tree import take
from fnrl.data.frames import Image
from fnrl.envs.batch import EnvBatch
from fnrl.envs.codecs import given_dtypes
from fnrl.envs.generators import ALL, noting_draws
from fnrl.envs.gymnasium.batch import GymnasiumBatch
from fnrl.envs.gymnasium.maker import Maker, failure, single_spaces
from fnrl.envs.gymnasium.wrappers import time_limit
from fnrl.envs.images import find_images
from fnrl.envs.masks.checks import CheckedBatch, CheckedTensorBatch
from fnrl.envs.masks.reading import MaskedTensorEnv, make_masked, needs_entry, unwrapped_paths
from fnrl.envs.mujoco.eligibility import is_mujoco, obstacle
from fnrl.envs.soundness.batched import try_batched
from fnrl.envs.soundness.bridged import try_bridged
from fnrl.envs.soundness.findings import Findings
from fnrl.envs.soundness.global_generators import generators_kept
from fnrl.envs.soundness.instances import Subject
from fnrl.envs.soundness.tensors import try_tensor
from fnrl.envs.task.atari import is_ale_vector, make_ale
from fnrl.envs.task.forms import Form, Wrapping, read_wrapping
from fnrl.envs.tensor.builtin import OWN_TASKS, TWINS
from fnrl.envs.tensor.env import TensorBatch, TensorEnv
from fnrl.envs.trial_policies import TrialPolicyFactory, constant
from fnrl.envs.vector.batch import Batched, VectorBatch, make_vector

Stepping = Literal["gymnasium", "mujoco.batch", "batched"]
EVALUATED_AT_ONCE = 10  # episodes of one member, outside tensor environments
_OWN_ID = "; if my.py registers it, import that first, or on the command line write my.py:{}"
# Each is entered with an environment and its `env_kwargs`, before the first instance is made.
watchers: list[Callable[[Any, dict[str, Any]], AbstractContextManager[Any]]] = []


@dataclass(frozen=True, eq=False)
class EnvSource:
    """An environment that any process can build.

    Attributes:
        name: the id, or else the name of the class.
        observation_space: that of one environment.
        action_space: that of one environment.
        tensor: the tensor form, which training uses if there is one.
        make: builds the Gymnasium form, if there is one.
        id: the id that the user gave, if they gave one.
        kwargs: the `env_kwargs`, which `make` and `tensor` already include.
        origin: the object that the user gave.
        max_steps: the time limit, if it is known.
        vector_size: the number of sub-environments, if `make` gives a vector environment.
        stepping: what steps the environments that `make` gives.
        why_bridged: for a MuJoCo task, why that is not `mujoco.batch`.
        images: the parts of an observation that are kept as frames.
        mask: where `masked` has put the action mask in the flat observation.
        logged: the keys of `info` that are recorded as each episode ends.
        eval_env: where its members are scored, if not in its own task.
        wrapping, form: what the wrappers of `make` ask of fnrl, and which form `open` gives.
        findings: of its trial.
        draws: the global generators that it used there.
        allow_flaws: whether it may train whatever those are.
        make_seconds: about how long one call of `make` takes.
    """

    name: str
    observation_space: spaces.Space
    action_space: spaces.Space
    tensor: TensorEnv | None = None
    make: Callable[..., Any] | None = None
    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: Any = None
    max_steps: int | None = None
    vector_size: int | None = None
    stepping: Stepping = "gymnasium"
    why_bridged: str | None = None
    images: tuple[Image, ...] = ()
    mask: MaskSpan | None = None
    logged: tuple[str, ...] = ()
    eval_env: "EnvSource | None" = None
    wrapping: Wrapping = Wrapping()
    form: Form = "trained"
    findings: Findings = Findings()
    draws: frozenset[str] = frozenset()
    allow_flaws: bool = False
    make_seconds: float = 0.0

    @property
    def features(self) -> int:
        """The length of the flat observation."""
        added = self.mask.size if self.mask and self.mask.is_added else 0
        return observation_size(self.observation_space) + added

    @property
    def shaping(self) -> tuple[str, ...]:
        return self.wrapping.shaping

    @property
    def normalizes(self) -> tuple[str, ...]:
        return self.wrapping.normalizes

    @property
    def is_shaped(self) -> bool:
        """Whether `open` gives other rewards or endings than the task's."""
        return bool(self.shaping) and self.form != "scored"

    def masked(self, mask: MaskSpan | None) -> "EnvSource":
        """With that action mask in its flat observations. The spaces stay the user's."""
        if mask is None or self.mask:
            return self
        if not mask.is_added:
            return replace(self, mask=mask)
        if self.stepping == "batched":
            raise needs_entry(self.name)
        return replace(self, mask=mask, tensor=self.tensor and MaskedTensorEnv(self.tensor))

    def tensor_batch(self, num_envs: int) -> TensorBatch:
        assert self.tensor is not None
        if self.mask:
            return CheckedTensorBatch(self.tensor, num_envs, self.mask, logged=self.logged)
        return TensorBatch(self.tensor, num_envs, logged=self.logged)

    def open(self, keys: Tensor, num_envs: int, processes: int = 1) -> EnvBatch:
        """Its Gymnasium form for members with these `keys`, with tensors on the keys' device."""
        envs = self._open(keys, num_envs, processes)
        return CheckedBatch(envs, self.mask) if self.mask else envs

    def _open(self, keys: Tensor, num_envs: int, processes: int) -> EnvBatch:
        assert self.make is not None
        if self.stepping == "mujoco.batch":
            from fnrl.envs.mujoco.batch import MujocoBatch

            return MujocoBatch(
                self.make, keys, num_envs, processes, self.logged, self.form == "scored"
            )
        make = self.wrapping.factory(self.make, self.form)
        if self.stepping == "batched":
            return VectorBatch(make, keys, num_envs, self.logged, self.is_shaped)
        if self.mask and self.mask.is_added:
            make = partial(make_masked, make)
        replays = False not in (self.findings.seed.ok, self.findings.independence.ok)
        how = self.logged, self.is_shaped, self.draws if replays else ALL
        return GymnasiumBatch(make, keys, num_envs, processes, *how)

    def scored(self) -> "EnvSource":
        """Where its members are scored."""
        return replace(self.eval_env or self, logged=self.logged, form="scored")

    def real(self) -> "EnvSource":
        """The Gymnasium form of a twin. Any other source is its own real form."""
        is_twin = self.tensor is not None and self.make is not None
        return replace(self, tensor=None) if is_twin else self


@dataclass(frozen=True, eq=False)
class Tasks:
    """Named environments that one agent learns together, as in `SharedPPO`.

    Each is anything that `train` takes as an environment, and their spaces may differ.
    """

    envs: Mapping[str, Any]

    def __post_init__(self) -> None:
        named = isinstance(self.envs, Mapping) and all(isinstance(n, str) for n in self.envs)
        if not named or not self.envs:
            raise FnrlError("Tasks takes a dict of named environments: Tasks({'a': 'CartPole-v1'})")
        object.__setattr__(self, "envs", dict(self.envs))


def resolve(
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    make_policy: TrialPolicyFactory = constant,
    max_envs: int | None = None,
) -> EnvSource:
    """Check an id, a factory, a class or a `TensorEnv`, and describe it.

    An id with no `env_kwargs` gives its tensor twin if it has one. Any other environment gets a
    trial, by the policy of `make_policy`, so that a mistake shows before any compilation.
    """
    if not isinstance(env_kwargs, Mapping | None):
        raise FnrlError(f"env_kwargs must be a dict, not a {type(env_kwargs).__name__}")
    keep_out_of_messages(kwargs := dict(env_kwargs or {}))
    if isinstance(env, EnvSource):
        return env
    with ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher(env, kwargs))
        return _from_any(env, kwargs, make_policy, max_envs)


def _from_any(
    env: Any, kwargs: dict[str, Any], make_policy: TrialPolicyFactory, max_envs: int | None
) -> EnvSource:
    if isinstance(env, str):
        source = _from_id(env, kwargs, make_policy, max_envs)
    elif isinstance(env, TensorEnv):
        source = _from_tensor(env, kwargs, make_policy)
    elif isinstance(env, Batched):
        if max_envs is not None and max_envs < EVALUATED_AT_ONCE:
            raise FnrlError(f"a Batched environment needs max_envs of at least {EVALUATED_AT_ONCE}")
        source = _from_batched(partial(env.make, **kwargs), make_policy)
    elif isinstance(env, gym.Env | VectorEnv):
        raise FnrlError(
            "env is an environment object, but every member needs its own; pass its id, its class "
            "or a factory such as `lambda: MyEnv()`"
        )
    elif callable(env):
        source = _from_factory(partial(env, **kwargs), make_policy, max_envs)
    else:
        raise FnrlError(
            f"env must be an id, a factory, a fnrl.Batched or a fnrl.TensorEnv, "
            f"not {one_line(env):.80}"
        )
    return replace(source, kwargs=kwargs, origin=env)


def _from_id(
    env_id: str, kwargs: dict[str, Any], make_policy: TrialPolicyFactory, max_envs: int | None
) -> EnvSource:
    if env_id in OWN_TASKS:
        return replace(_from_tensor(OWN_TASKS[env_id], kwargs, make_policy), name=env_id, id=env_id)
    spec = _look_up(env_id)
    make = partial(gym.make, _portable(spec), **kwargs)
    if kwargs or not _has_twin(spec):
        return replace(
            _from_factory(make, make_policy, max_envs, by_id=True), name=spec.id, id=env_id
        )
    twin = TWINS[spec.id]
    return replace(_describe_tensor(twin), name=spec.id, id=env_id, make=make)


def _look_up(env_id: str) -> EnvSpec:
    """Look up `Name-v0`, or `module:Name-v0` after importing the module that registers it."""
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == module:
                raise FnrlError(f"{error}{_OWN_ID.format(name)}") from None
            raise failure(f"while {module!r} was imported", error) from error
    if name not in gym.registry:
        raise unknown("environment", name, [*gym.registry, *OWN_TASKS], _OWN_ID.format(name))
    return gym.registry[name]


def _has_twin(spec: EnvSpec) -> bool:
    """Whether there is a twin, and the user has not registered something else under its id."""
    return (
        spec.id in TWINS
        and str(spec.entry_point).startswith("gymnasium.envs.classic_control.")
        and spec.max_episode_steps == TWINS[spec.id].max_steps
        and not (spec.kwargs or spec.additional_wrappers)
    )


def _portable(spec: EnvSpec) -> EnvSpec:
    """A spec that holds the class itself, and so works where the id was never registered."""
    if not isinstance(spec.entry_point, str):
        return spec
    if spec.entry_point.startswith("gymnasium.envs.mujoco") and not find_spec("mujoco"):
        raise missing_extra(spec.id, "mujoco")
    try:
        creator: Any = load_env_creator(spec.entry_point)
    except Exception as error:
        raise FnrlError(f"{spec.id} cannot be loaded: {one_line(error)}") from error
    return replace(spec, entry_point=creator)


def _from_factory(
    make: Callable[[], Any],
    make_policy: TrialPolicyFactory,
    max_envs: int | None,
    by_id: bool = False,
) -> EnvSource:
    with generators_kept(), closing(Maker(make)) as maker:
        env = maker.call(0)
        if isinstance(env, TensorEnv):
            return _from_tensor(env, {}, make_policy)
        specs = _registered_specs(maker.adopt(env))
        make, wrapping = _read(maker)
        env = maker.made[0]
        source = EnvSource(
            env.spec.id if env.spec else type(env.unwrapped).__name__,
            *single_spaces(env),
            make=partial(_make_registered, specs, make),
            wrapping=wrapping,
            max_steps=time_limit(env),
            vector_size=env.num_envs if isinstance(env, VectorEnv) else None,
        )
        if is_mujoco(env):
            if not (why := obstacle(env, by_id)):
                return replace(source, stepping="mujoco.batch")
            source = replace(source, why_bridged=why)
        own = source.observation_space, source.action_space
        check_spaces(*own)
        trial_policy = make_policy(*own)
        is_wrapped = bool(trial_policy.mask and trial_policy.mask.is_added)
        supply = partial(make_masked, maker.hand_over) if is_wrapped else maker.hand_over
        if maker.draws:  # the trial must make its own, from its seeds
            maker.close()
        subject = Subject(supply, source.vector_size or 1, own, source.max_steps, trial_policy)
        with noting_draws() as draws:
            findings, obs, next_obs, dtypes = try_bridged(subject, max_envs)
    images = find_images(own[0], obs, next_obs, unwrapped_paths(dtypes) if is_wrapped else dtypes)
    return replace(
        source, images=images, findings=findings, draws=frozenset(draws), make_seconds=maker.seconds
    )


def _read(maker: Maker) -> tuple[Callable[..., Any], Wrapping]:
    """The factory to keep, and its wrapping. `maker` is left with an instance for the trial."""
    if is_ale_vector(maker.made[0]):
        maker.switch_to(partial(make_ale, maker.make))
    make, wrapping = maker.make, read_wrapping(maker.made[0])
    if not wrapping.is_plain:
        maker.switch_to(wrapping.factory(make, "tried"))
    return make, wrapping


def _from_batched(make: Callable[[list[int]], Any], make_policy: TrialPolicyFactory) -> EnvSource:
    with closing(make_vector(make, [0])) as env:
        make = partial(make_ale, make) if is_ale_vector(env) else make
        wrapping = None if is_ale_vector(env) else read_wrapping(env)
    if wrapping is None:
        with closing(make_vector(make, [0])) as env:
            wrapping = read_wrapping(env)
    trial, findings = try_batched(wrapping.factory(make, "tried"), make_policy)
    return EnvSource(
        trial.name,
        *trial.spaces,
        make=make,
        max_steps=trial.max_steps,
        stepping="batched",
        wrapping=wrapping,
        images=find_images(trial.spaces[0], trial.seen[0], trial.first_step[1], trial.dtypes),
        findings=findings,
    )


def _registered_specs(env: Any) -> list[EnvSpec]:
    """The registry's entries for the ids that a factory passed to `gymnasium.make`."""
    base = env.unwrapped
    has_parts = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    ids = {spec.id for spec in (base.get_attr("spec") if has_parts else [base.spec]) if spec}
    return [_portable(gym.registry[env_id]) for env_id in sorted(ids) if env_id in gym.registry]


def _make_registered(specs: list[EnvSpec], make: Callable[[], Any]) -> Any:
    """Call a factory, perhaps in a worker that never ran the user's `gymnasium.register`."""
    for spec in specs:
        gym.registry.setdefault(spec.id, spec)
    return make()


def _from_tensor(
    env: TensorEnv, kwargs: dict[str, Any], make_policy: TrialPolicyFactory
) -> EnvSource:
    source = _describe_tensor(env)
    if kwargs:
        raise FnrlError(f"{source.name} is already built, so it takes no env_kwargs")
    trial_policy = make_policy(source.observation_space, source.action_space)
    batch = TensorBatch(
        MaskedTensorEnv(env) if trial_policy.mask and trial_policy.mask.is_added else env, 2
    )
    try:
        with generators_kept():
            findings, obs, next_obs = try_tensor(batch, trial_policy, env.observation_space)
            first = take(batch.start(random.key(0)).state, 0)
            dtypes = given_dtypes(env.observation_space, env.observe(first))
    except FnrlError as error:
        raise FnrlError(f"{source.name}: {error}") from error
    except Exception as error:
        raise failure(f"in a trial of {source.name} under vmap", error) from error
    images = find_images(env.observation_space, obs, next_obs, dtypes)
    return replace(source, images=images, findings=findings)


def _describe_tensor(env: TensorEnv) -> EnvSource:
    name, max_steps = type(env).__name__, getattr(env, "max_steps", None)
    if not isinstance(max_steps, int) or not 0 < max_steps < 2**31:
        raise FnrlError(f"{name}.max_steps must be an int from 1 to 2**31 - 1, not {max_steps!r}")
    observation_space, action_space = single_spaces(env)
    check_spaces(observation_space, action_space)
    return EnvSource(name, observation_space, action_space, tensor=env, max_steps=max_steps)
