"""What Gymnasium's v5 tasks observe, reward and report, for `[N]` simulations at once.

A task annotates the `env_kwargs` that it reads. `d` has MjData's fields, each with a leading
axis of simulations, and `d.action` as the task was given it. The formulas are those in Gymnasium's
documentation of each task. Sums are grouped as there, since control costs round to float32.
`symbols.py` also runs them to write C++, so they keep to the operations that it has.
"""

from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np

Array = np.ndarray
Range = tuple[float, float]


class Judged(NamedTuple):
    """`[N]` each. `terms` are the reward's parts, under their names in `info`."""

    reward: Array
    terminated: Array | bool
    terms: dict[str, Array]


class Task:
    """Attributes: `derived` names the fields that it reads, other than the state's own."""

    derived: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        self.model = model
        vars(self).update(kwargs)

    def position(self, d: Any) -> Array:
        """`[N, axes]`: the place whose velocity is rewarded."""
        return d.qpos[:, :1]

    def observe(self, d: Any) -> list[Array]:
        """The observation's parts, each `[N, ...]`."""
        raise NotImplementedError

    def judge(self, d: Any, velocity: Array) -> Judged:
        raise NotImplementedError

    def report(self, d: Any, velocity: Array) -> dict[str, Array]:
        """The rest of `info`."""
        return {}


def _control_cost(weight: float, action: Array) -> Array:
    """`-weight * |action|^2`, in the precision that NumPy gives to one action's cost."""
    total = (action * action).sum(1)
    return -weight * total.astype(type(weight * total.dtype.type()), copy=False)


def _squares(x: Array) -> Array:
    return np.square(x).reshape(len(x), -1).sum(1)


def _total(terms: dict[str, Array]) -> Array:
    return reduce(np.add, terms.values())


def _length(x: Array) -> Array:
    return np.sqrt(_squares(x))


def _clip(x: Array, low: float, high: float) -> Array:
    return np.minimum(np.maximum(x, low), high)  # quicker than np.clip on a few rows


def _inside(x: Array, bounds: Range) -> Array:
    return (bounds[0] < x) & (x < bounds[1])


def _in_plane(d: Any, velocity: Array | None = None) -> dict[str, Array]:
    place = {"x_position": d.qpos[:, 0], "y_position": d.qpos[:, 1]}
    if velocity is None:
        return place
    moving = {"x_velocity": velocity[:, 0], "y_velocity": velocity[:, 1]}
    return place | moving | {"distance_from_origin": _length(d.qpos[:, :2])}


class HalfCheetah(Task):
    forward_reward_weight: float
    ctrl_cost_weight: float
    exclude_current_positions_from_observation: bool

    def observe(self, d: Any) -> list[Array]:
        return [d.qpos[:, int(self.exclude_current_positions_from_observation) :], d.qvel]

    def judge(self, d: Any, velocity: Array) -> Judged:
        forward = self.forward_reward_weight * velocity[:, 0]
        control = _control_cost(self.ctrl_cost_weight, d.action)
        return Judged(forward + control, False, {"reward_forward": forward, "reward_ctrl": control})

    def report(self, d: Any, velocity: Array) -> dict[str, Array]:
        return {"x_position": d.qpos[:, 0], "x_velocity": velocity[:, 0]}


class Swimmer(HalfCheetah):
    """A runner that moves in the plane."""

    def position(self, d: Any) -> Array:
        return d.qpos[:, :2]

    def observe(self, d: Any) -> list[Array]:
        return [d.qpos[:, 2 * self.exclude_current_positions_from_observation :], d.qvel]

    def report(self, d: Any, velocity: Array) -> dict[str, Array]:
        return _in_plane(d, velocity)


class Upright(HalfCheetah):
    """A runner that is also paid for staying healthy."""

    healthy_reward: float
    terminate_when_unhealthy: bool
    healthy_z_range: Range

    def is_healthy(self, d: Any) -> Array:
        raise NotImplementedError

    def costs(self, d: Any) -> dict[str, Array]:
        return {"reward_ctrl": _control_cost(self.ctrl_cost_weight, d.action)}

    def judge(self, d: Any, velocity: Array) -> Judged:
        healthy, costs = self.is_healthy(d), self.costs(d)
        forward, alive = self.forward_reward_weight * velocity[:, 0], healthy * self.healthy_reward
        return Judged(
            forward + alive + sum(costs.values()),
            ~healthy if self.terminate_when_unhealthy else False,
            {"reward_forward": forward, "reward_survive": alive, **costs},
        )


class Walker2d(Upright):
    healthy_angle_range: Range

    def observe(self, d: Any) -> list[Array]:
        return [super().observe(d)[0], _clip(d.qvel, -10, 10)]

    def is_healthy(self, d: Any) -> Array:
        height, angle = d.qpos[:, 1], d.qpos[:, 2]
        return _inside(height, self.healthy_z_range) & _inside(angle, self.healthy_angle_range)

    def report(self, d: Any, velocity: Array) -> dict[str, Array]:
        risen = d.qpos[:, 1] - self.model.qpos0[1]
        return super().report(d, velocity) | {"z_distance_from_origin": risen}


class Hopper(Walker2d):
    healthy_state_range: Range

    def is_healthy(self, d: Any) -> Array:
        state = np.concatenate([d.qpos[:, 2:], d.qvel], 1)
        return super().is_healthy(d) & _inside(state, self.healthy_state_range).all(1)


class Ant(Upright, Swimmer):
    derived = ("xpos", "cfrc_ext")

    contact_cost_weight: float
    contact_force_range: Range
    main_body: int | str
    include_cfrc_ext_in_observation: bool

    def position(self, d: Any) -> Array:
        return d.xpos[:, self.model.body(self.main_body).id, :2]

    def observe(self, d: Any) -> list[Array]:
        forces = [self._forces(d)[:, 1:]] if self.include_cfrc_ext_in_observation else []
        return super().observe(d) + forces

    def is_healthy(self, d: Any) -> Array:
        (low, high), height = self.healthy_z_range, d.qpos[:, 2]
        finite = np.isfinite(d.qpos).all(1) & np.isfinite(d.qvel).all(1)
        return finite & (low <= height) & (height <= high)

    def costs(self, d: Any) -> dict[str, Array]:
        contact = self.contact_cost_weight * _squares(self._forces(d))
        return super().costs(d) | {"reward_contact": -contact}

    def _forces(self, d: Any) -> Array:
        return _clip(d.cfrc_ext, *self.contact_force_range)


class HumanBody(Task):
    derived = ("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext", "ten_length", "ten_velocity")

    exclude_current_positions_from_observation: bool
    include_cinert_in_observation: bool
    include_cvel_in_observation: bool
    include_qfrc_actuator_in_observation: bool
    include_cfrc_ext_in_observation: bool

    def observe(self, d: Any) -> list[Array]:
        optional = (
            (self.include_cinert_in_observation, d.cinert[:, 1:]),
            (self.include_cvel_in_observation, d.cvel[:, 1:]),
            (self.include_qfrc_actuator_in_observation, d.qfrc_actuator[:, 6:]),
            (self.include_cfrc_ext_in_observation, d.cfrc_ext[:, 1:]),
        )
        position = d.qpos[:, 2 * self.exclude_current_positions_from_observation :]
        return [position, d.qvel, *(part for included, part in optional if included)]

    def tendons(self, d: Any) -> dict[str, Array]:
        return {"tendon_length": d.ten_length, "tendon_velocity": d.ten_velocity}


class Humanoid(HumanBody, Upright):
    contact_cost_weight: float
    contact_cost_range: Range

    def position(self, d: Any) -> Array:
        mass = self.model.body_mass
        return (mass[:, None] * d.xipos[..., :2]).sum(1) / mass.sum()

    def is_healthy(self, d: Any) -> Array:
        return _inside(d.qpos[:, 2], self.healthy_z_range)

    def costs(self, d: Any) -> dict[str, Array]:
        contact = _clip(self.contact_cost_weight * _squares(d.cfrc_ext), *self.contact_cost_range)
        return {
            "reward_ctrl": _control_cost(self.ctrl_cost_weight, d.ctrl),
            "reward_contact": -contact,
        }

    def report(self, d: Any, velocity: Array) -> dict[str, Array]:
        return _in_plane(d, velocity) | self.tendons(d)


class HumanoidStandup(HumanBody):
    uph_cost_weight: float  # Gymnasium takes it, and never applies it
    ctrl_cost_weight: float
    impact_cost_weight: float
    impact_cost_range: Range

    def judge(self, d: Any, velocity: Array) -> Judged:
        impact = _clip(self.impact_cost_weight * _squares(d.cfrc_ext), *self.impact_cost_range)
        terms = {
            "reward_linup": d.qpos[:, 2] / self.model.opt.timestep,
            "reward_quadctrl": _control_cost(self.ctrl_cost_weight, d.ctrl),
            "reward_impact": -impact,
        }
        return Judged(_total(terms) + 1, False, terms)

    def report(self, d: Any, velocity: Array) -> dict[str, Array]:
        risen = d.qpos[:, 2] - self.model.qpos0[2]
        return _in_plane(d) | self.tendons(d) | {"z_distance_from_origin": risen}


class InvertedPendulum(Task):
    def observe(self, d: Any) -> list[Array]:
        return [d.qpos, d.qvel]

    def judge(self, d: Any, velocity: Array) -> Judged:
        finite = np.isfinite(d.qpos).all(1) & np.isfinite(d.qvel).all(1)
        upright = finite & (np.abs(d.qpos[:, 1]) <= 0.2)
        return Judged(upright * 1.0, ~upright, {"reward_survive": upright * 1})


class InvertedDoublePendulum(Task):
    derived = ("site_xpos", "qfrc_constraint")

    healthy_reward: float

    def observe(self, d: Any) -> list[Array]:
        angles = d.qpos[:, 1:]
        limited = [_clip(x, -10, 10) for x in (d.qvel, d.qfrc_constraint[:, :1])]
        return [d.qpos[:, :1], np.sin(angles), np.cos(angles), *limited]

    def judge(self, d: Any, velocity: Array) -> Judged:
        along, height = d.site_xpos[:, 0, 0], d.site_xpos[:, 0, 2]
        fallen = height <= 1
        terms = {
            "reward_survive": self.healthy_reward * ~fallen,
            "distance_penalty": -(0.01 * np.square(along) + np.square(height - 2)),
            "velocity_penalty": -(
                0.001 * np.square(d.qvel[:, 1]) + 0.005 * np.square(d.qvel[:, 2])
            ),
        }
        return Judged(_total(terms), fallen, terms)


class Arm(Task):
    derived = ("xpos",)

    reward_dist_weight: float
    reward_control_weight: float

    def place(self, d: Any, body: str) -> Array:
        return d.xpos[:, self.model.body(body).id]

    def costs(self, d: Any, miss: Array) -> dict[str, Array]:
        return {
            "reward_dist": -self.reward_dist_weight * _length(miss),
            "reward_ctrl": _control_cost(self.reward_control_weight, d.action),
        }


class Reacher(Arm):
    def observe(self, d: Any) -> list[Array]:
        angles = d.qpos[:, :2]
        return [np.cos(angles), np.sin(angles), d.qpos[:, 2:], d.qvel[:, :2], self._miss(d)[:, :2]]

    def judge(self, d: Any, velocity: Array) -> Judged:
        terms = self.costs(d, self._miss(d))
        return Judged(_total(terms), False, terms)

    def _miss(self, d: Any) -> Array:
        return self.place(d, "fingertip") - self.place(d, "target")


class Pusher(Arm):
    reward_near_weight: float

    def observe(self, d: Any) -> list[Array]:
        places = [self.place(d, body) for body in ("tips_arm", "object", "goal")]
        return [d.qpos[:, :7], d.qvel[:, :7], *places]

    def judge(self, d: Any, velocity: Array) -> Judged:
        tip, pushed, goal = self.observe(d)[2:]
        near = -self.reward_near_weight * _length(pushed - tip)
        terms = self.costs(d, pushed - goal) | {"reward_near": near}
        return Judged(_total(terms), False, terms)


TASKS: dict[str, type[Task]] = {
    f"{task.__name__}Env": task
    for task in (
        *(Ant, HalfCheetah, Hopper, Humanoid, HumanoidStandup, InvertedDoublePendulum),
        *(InvertedPendulum, Pusher, Reacher, Swimmer, Walker2d),
    )
}
"""By the name of Gymnasium's class."""
