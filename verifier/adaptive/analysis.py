"""The nominal, the worst found and the proven cost of an adaptive network on a set of inputs."""

import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from verifier.adaptive.cost_model import CostModel, GateSource, load_cost_model
from verifier.adaptive.ilfo import IlfoAttack
from verifier.adaptive.input_set import InputSet
from verifier.adaptive.proof import TIMEOUT_REASON, CostProof, ProofProgress
from verifier.api.arithmetic import get_arithmetic
from verifier.api.warm_up import prepare_kernels
from verifier.arrays import Floats
from verifier.budget import Budget, DeadlineExceeded, count_usable_cores
from verifier.deadlines import run_until
from verifier.errors import InputError, check_timeout
from verifier.network.model import ModelSource
from verifier.settings import Settings
from verifier.spec.builders import build_input_set
from verifier.spec.formula import Formula

_NOISE_SAMPLES = 100
_GRACE_SECONDS = 0.3  # after the deadline, for the analysis thread to stop


@dataclass(frozen=True)
class MeasuredInput:
    cost: float  # of the decisions that onnxruntime takes
    distance: float  # Euclidean, from the nominal input
    inputs: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class CostResult:
    """An input is None if it was not searched for, or if none was found that satisfies `assume`."""

    nominal: MeasuredInput
    noise: MeasuredInput | None  # the costliest of 100 random changes of the attack's size
    attack: MeasuredInput | None
    worst: MeasuredInput | None  # the costliest input found by any stage
    bound: float  # no input in the set costs more
    budget: float | None
    reason: str | None  # why the bound is above the worst cost
    nodes: int
    seconds: float
    arithmetic: str  # that `bound` covers: real, or the network's floating-point type

    @property
    def is_exact(self) -> bool:
        return self.worst is not None and self.worst.cost == self.bound

    @property
    def status(self) -> Literal["holds", "violated", "undecided"] | None:
        """Whether the cost is within `budget`. None if there is no budget."""
        if self.budget is None:
            return None
        if self.worst and self.worst.cost > self.budget:
            return "violated"
        return "holds" if self.bound <= self.budget else "undecided"

    def record(self) -> dict[str, Any]:
        return {"status": self.status, "exact": self.is_exact, **asdict(self)}


def cost(
    network: ModelSource,
    point: ArrayLike | None = None,
    radius: float | None = None,
    *,
    box: tuple[ArrayLike, ArrayLike] | None = None,
    assume: str | Sequence[str] = (),
    norm: float = np.inf,
    gates: GateSource = None,
    budget: float | None = None,
    penalty: float | None = None,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> CostResult:
    """Find the costliest input and prove a bound on the cost, within about `timeout` seconds.

    The inputs are within `radius` of `point` in `norm` (2 or infinity), lie in `box` = (lower,
    upper), and satisfy `assume`. The nominal input is `point`, or else the centre of the box.
    `gates` is a YAML file or its content; by default they are detected in the model. `penalty`
    weights the attack's loss against the squared norm of its perturbation. Raises InputError.
    """
    start = time.monotonic()
    cost_model = load_cost_model(network, gates)
    condition, centre = build_input_set(
        cost_model.network.input_count, point, radius, box, assume, norm
    )
    elapsed = time.monotonic() - start
    analyser = CostAnalyser(cost_model, budget, penalty, timeout, settings or Settings())
    return analyser(condition, centre, elapsed)


class CostAnalyser:
    """Analyses one network on any number of input sets, each within the time limit."""

    def __init__(
        self,
        cost_model: CostModel,
        budget: float | None,
        penalty: float | None,
        timeout: float | None,
        settings: Settings,
    ) -> None:
        check_timeout(timeout)
        if penalty is not None and not penalty > 0:
            raise InputError(f"the penalty must be above 0, not {penalty}")
        if budget is not None and not 0 <= budget < math.inf:
            raise InputError(f"the budget must be finite and not negative, not {budget}")
        if settings.part:
            raise InputError("a cost analysis cannot be divided by the setting 'part'")
        self._cost_model = cost_model
        self._settings = settings
        self._budget = budget
        self._penalty = penalty
        self._timeout = timeout or math.inf
        prepare_kernels()

    @cached_property
    def _ilfo_attack(self) -> IlfoAttack:
        return IlfoAttack(self._cost_model)

    def __call__(self, condition: Formula, centre: Floats, elapsed: float = 0.0) -> CostResult:
        """Analyse the inputs that satisfy `condition`. `elapsed` seconds count as already used."""
        start = time.monotonic() - elapsed
        cost_model = self._cost_model
        settings = self._settings
        time_budget = Budget(
            start + self._timeout, lambda: settings.limit_cores(count_usable_cores())
        )
        # The analysis runs in another thread, which publishes its intermediate results here.
        attacks: list[tuple[Floats | None, Floats | None]] = [(None, None)]
        latest_progress = deque(
            [ProofProgress(None, cost_model.bound_cost(cost_model.undecided_path), TIMEOUT_REASON)],
            maxlen=1,
        )

        def run_analysis() -> None:
            inputs = InputSet(cost_model, condition)
            latest_progress.append(
                replace(latest_progress[0], worst=inputs.select_costliest([centre]))
            )
            if settings.attack:
                attacks.append(self._run_attacks(inputs, centre, time_budget))
            candidates = (point for point in (centre, *reversed(attacks[-1])) if point is not None)
            proof = CostProof(inputs, inputs.select_costliest(candidates), settings, time_budget)
            proof.run(latest_progress.append)

        with suppress(DeadlineExceeded):
            run_until(max(time_budget.deadline, time.monotonic()) + _GRACE_SECONDS, run_analysis)
        progress = latest_progress[0]
        if progress.bound < 0:
            raise InputError("no input meets the conditions")

        def measure_input(point: Floats) -> MeasuredInput:
            distance = float(np.linalg.norm(point - centre))
            return MeasuredInput(
                float(cost_model.measure_cost(point)), distance, tuple(point.tolist())
            )

        noise, attack, worst = (
            None if point is None else measure_input(point)
            for point in (*attacks[-1], progress.worst)
        )
        return CostResult(
            nominal=measure_input(centre),
            noise=noise,
            attack=attack,
            worst=max(filter(None, (worst, attack, noise)), key=lambda r: r.cost, default=None),
            bound=float(progress.bound),
            budget=self._budget,
            reason=progress.reason,
            nodes=progress.nodes,
            seconds=time.monotonic() - start,
            arithmetic=get_arithmetic(cost_model.network, settings),
        )

    def _run_attacks(
        self, inputs: InputSet, centre: Floats, time_budget: Budget
    ) -> tuple[Floats | None, Floats | None]:
        """Return the costliest point found by random noise, and that found by ILFO."""
        ilfo = self._ilfo_attack
        box = inputs.box
        rng = np.random.default_rng(self._settings.seed)
        signs = rng.choice([-1.0, 1.0], (_NOISE_SAMPLES, len(centre)))
        with np.errstate(all="ignore"):
            if self._penalty is None:
                candidates = ilfo.attack_in_box(centre, box, rng, time_budget)
                noise = np.where(signs > 0, *box)
            else:
                candidates = ilfo.attack_with_penalty(centre, box, self._penalty, time_budget)
                size = np.linalg.norm(candidates[0] - centre) / math.sqrt(len(centre))
                noise = np.clip(centre + size * signs, *box)
            costliest_noise = inputs.select_costliest(ilfo.select_costliest(noise))
            return costliest_noise, inputs.select_costliest(candidates)
