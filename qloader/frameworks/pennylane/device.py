"""`qml.device("qloader.qubit")` and `qml.device("qloader.mixed")`."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.devices import DefaultQubit, Device, ExecutionConfig, default_mixed, default_qubit
from pennylane.devices.modifiers import simulator_tracking, single_tape_support
from pennylane.devices.qubit.sampling import jax_random_split
from pennylane.math import Interface
from pennylane.operation import Operator
from pennylane.tape import QuantumScript
from torch import Tensor

from qloader.errors import InputError, require_one_of
from qloader.frameworks.pennylane.decomposition import is_accepted
from qloader.frameworks.pennylane.execution import Options, Task, one_or_all, run
from qloader.frameworks.pennylane.gradients import as_tensor
from qloader.frameworks.pennylane.plans import DeviceSettings
from qloader.frameworks.pennylane.postselection import GUARDED, trains_postselection
from qloader.frameworks.pennylane.preparation import prepare, require_pure
from qloader.frameworks.pennylane.rebinding import rebound
from qloader.frameworks.pennylane.rules import RULES, UnsupportedError
from qloader.support.devices import parse_device
from qloader.support.libraries import is_instance

_OWN_GRADIENTS = ("best", "backprop", "adjoint", "device")  # all mean the adjoint method here
_JAX = (Interface.JAX, Interface.JAX_JIT)
_KEEPS_TEMPLATES = "keeps_templates"  # the name of a device option


@simulator_tracking
@single_tape_support
class _Device(Device):
    """What the two devices share."""

    pennylane_requires = ">=0.45"
    _is_mixed: bool

    def __init__(
        self,
        wires: Any = None,
        dtype: torch.dtype = torch.complex128,
        device: torch.device | str | int | None = None,
        *,
        shots: Any = None,
        seed: Any = "global",
    ) -> None:
        super().__init__(wires, shots)
        self._settings = _settings(dtype, device)
        if isinstance(seed, str) and seed == "global":
            seed = np.random.randint(0, 10_000_000)  # the draw that `default.qubit` makes
        self._key = seed if is_instance(seed, "jax.Array") else None
        self._rng = np.random.default_rng(seed if self._key is None else None)
        self._debugger: Any = None  # `qml.snapshots` puts its collector here

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2 saved the settings as a dict, and had neither a key nor snapshots."""
        self.__dict__.update({"_key": None, "_debugger": None} | state)
        if isinstance(old := state["_settings"], dict):
            self._settings = _settings(**old)

    def supports_derivatives(
        self, execution_config: ExecutionConfig | None = None, circuit: QuantumScript | None = None
    ) -> bool:
        is_own = execution_config is None or execution_config.gradient_method in _OWN_GRADIENTS
        return is_own and (circuit is None or not circuit.shots)

    supports_vjp = supports_derivatives

    def setup_execution_config(
        self, config: ExecutionConfig | None = None, circuit: QuantumScript | None = None
    ) -> ExecutionConfig:
        config = config or ExecutionConfig()
        if (method := config.mcm_config.mcm_method) not in (None, "deferred"):
            raise UnsupportedError(
                f"{self.name} defers mid-circuit measurements, so mcm_method cannot be {method!r}."
            )
        # A transform that follows the device's own, such as `add_noise(level="device")`, must see
        # single gates. It asks for the pipeline with no circuit, or extends it in a subclass.
        is_extended = type(self).preprocess_transforms is not _Device.preprocess_transforms
        keeps = circuit is not None and not is_extended
        changes: dict[str, Any] = {"device_options": {_KEEPS_TEMPLATES: keeps}}
        is_own = config.gradient_method in _OWN_GRADIENTS
        if guarded := GUARDED.get(config.gradient_method):
            changes["gradient_method"] = guarded
            is_own = circuit is not None and not circuit.shots and trains_postselection(circuit)
        if is_own:
            changes |= {"gradient_method": "backprop", "use_device_gradient": True}
        elif keeps and self._takes_own_arrays(config, circuit):
            changes["convert_to_numpy"] = False
        return replace(config, **changes)

    def preprocess_transforms(
        self, execution_config: ExecutionConfig | None = None
    ) -> qml.CompilePipeline:
        keeps = execution_config and execution_config.device_options.get(_KEEPS_TEMPLATES)
        program = qml.CompilePipeline()
        program.add_transform(
            prepare, self.wires, self.name, self._is_mixed, None if keeps else self._is_single_gate
        )
        return program

    def execute(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> tuple[Any, ...]:
        config = execution_config or ExecutionConfig()
        interface = config.interface if config.gradient_method == "backprop" else Interface.NUMPY
        options = self._options(interface == Interface.TORCH, config.mcm_config.postselect_mode)
        if config.interface == Interface.AUTOGRAD and interface == Interface.NUMPY:
            circuits, options = [*map(_untraced, circuits)], options._replace(unboxes=True)
        tasks, key = [], self._key  # as on `default.qubit`, each call starts from the seed
        for tape in circuits:
            key, own = jax_random_split(key)
            tasks.append(self._task(tape, options, jax_random_split(own)[1]))
            if self._debugger is not None and self._debugger.active:
                self._take_snapshots(tape, options, own)
        if interface in (Interface.NUMPY, Interface.TORCH):
            return tuple(run(tasks))
        return tuple(_as_arrays(result, interface.get_like()) for result in run(tasks))

    def compute_derivatives(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> tuple[Any, ...]:
        """For direct calls. A QNode differentiates `execute` itself."""
        jacobians = []
        for tape in circuits:
            results, leaves = self._at_leaves(tape)
            blocks = [one_or_all(_jacobians(result, leaves)) for result in results]
            jacobians.append(one_or_all(blocks))
        return tuple(jacobians)

    def compute_vjp(
        self,
        circuits: Sequence[QuantumScript],
        cotangents: Sequence[Any],
        execution_config: ExecutionConfig | None = None,
    ) -> tuple[Any, ...]:
        """For direct calls, like `compute_derivatives`."""
        products = []
        for tape, given in zip(circuits, cotangents, strict=True):
            results, leaves = self._at_leaves(tape)
            pairs = zip(results, [given] if len(results) == 1 else given, strict=True)
            with torch.enable_grad():
                total = sum((result * as_tensor(weights)).real.sum() for result, weights in pairs)
            products.append(tuple(_gradients(total, leaves)))
        return tuple(products)

    def _takes_own_arrays(self, config: ExecutionConfig, circuit: QuantumScript | None) -> bool:
        """Whether PennyLane should not convert to NumPy, which would leave a GPU or a `jit`.

        Under autograd it would only be slow, as it makes each gate of each shifted tape anew.
        """
        if config.interface == Interface.AUTOGRAD:
            return config.derivative_order == 1
        if config.interface in _JAX and circuit is not None and circuit.shots:
            return self._key is not None and config.derivative_order == 1
        return config.gradient_method is None and config.interface in (Interface.TORCH, *_JAX)

    def _is_single_gate(self, op: Operator) -> bool:
        """Whether PennyLane's own device would leave it as it is."""
        theirs = default_mixed if self._is_mixed else default_qubit
        return theirs.stopping_condition(op) or (is_accepted(op) and not op.has_decomposition)

    def _options(self, in_torch: bool, postselect_mode: str | None = None) -> Options:
        fills_shots = postselect_mode not in (None, "hw-like")
        return Options(self._settings, self._is_mixed, in_torch, fills_shots, self._rng)

    def _task(self, tape: QuantumScript, options: Options, key: Any = None) -> Task:
        task = Task(tape, options, key)
        if task.plan.blueprint.is_mixed and not self._is_mixed:
            require_pure(tape.operations, self.name)
        return task

    def _take_snapshots(self, tape: QuantumScript, options: Options, key: Any) -> None:
        """Run the gates before each snapshot, and file its result as `default.qubit` does."""
        taken = self._debugger.snapshots
        for k, op in enumerate(tape.operations):
            if not isinstance(op, qml.Snapshot):
                continue
            measurement, shots = (op.hyperparameters[name] for name in ("measurement", "shots"))
            shots = tape.shots if shots == "workflow" else shots
            (result,) = run([Task(QuantumScript(tape[:k], [measurement], shots), options, key)])
            tag = len(taken) if op.tag is None else op.tag
            if tag in taken:
                result = [*(taken[tag] if isinstance(taken[tag], list) else [taken[tag]]), result]
            taken[tag] = result

    @torch.enable_grad()
    def _at_leaves(self, tape: QuantumScript) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The tape's results, with tensors that need gradients as its trainable parameters."""
        leaves = [as_tensor(each).requires_grad_() for each in tape.get_parameters()]
        given = dict(zip(sorted(tape.trainable_params), leaves, strict=True))
        data = (given.get(k, each) for k, each in enumerate(tape.get_parameters(False)))
        with qml.QueuingManager.stop_recording():
            operations = [rebound(op, [next(data) for _ in op.data]) for op in tape.operations]
            measurements = [
                type(m)(obs=rebound(m.obs, [next(data) for _ in m.obs.data])) if m.obs else m
                for m in tape.measurements
            ]
        bound = QuantumScript(operations, measurements)
        (results,) = run([self._task(bound, self._options(in_torch=True))])
        return [results] if len(tape.measurements) == 1 else results, leaves


class QubitDevice(_Device):
    """`qml.device("qloader.qubit")`: a state vector simulator that runs a batch at once.

    Args:
        wires: A number of wires, or their labels. By default they are those that a circuit uses.
        dtype: `torch.complex128` or `torch.complex64`.
        device: Where to run. The default is where the tensors lie, and results always go there.
        shots: As for `default.qubit`.
        seed: For sampling. "global" draws one from `numpy.random`, and None from the system. It
            may be a JAX key.
    """

    name, _is_mixed = "qloader.qubit", False


# `quantum_fisher` asks for this class. Otherwise it takes a way that needs a spare wire.
DefaultQubit.register(QubitDevice)


class MixedDevice(_Device):
    """`qml.device("qloader.mixed")`: a density matrix simulator, for up to 15 noisy qubits.

    It has the arguments of `qloader.qubit`. `readout_prob` is the chance that each measured bit is
    flipped, which leaves states, density matrices and entropies as they are.
    """

    name, _is_mixed = "qloader.mixed", True

    def __init__(self, *args: Any, readout_prob: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if readout_prob is not None:
            if not (isinstance(readout_prob, Real) and 0 <= float(readout_prob) <= 1):
                raise InputError(f"readout_prob is a number from 0 to 1, not {readout_prob!r}.")
            self._settings = self._settings._replace(readout=float(readout_prob))


def _settings(dtype: torch.dtype, device: torch.device | str | int | None) -> DeviceSettings:
    require_one_of("dtype", dtype, (torch.complex64, torch.complex128))
    return DeviceSettings(dtype, None if device is None else parse_device(device), readout=0.0)


def _untraced(tape: QuantumScript) -> QuantumScript:
    """Take all but the angles out of autograd, which is not to follow this run."""
    has_numbers = any(m.obs is not None and m.obs.data for m in tape.measurements)
    if has_numbers or not RULES.keys() >= set(map(type, tape.operations)):
        (tape,), _ = qml.transforms.convert_to_numpy_parameters(tape)
    return tape


def _as_arrays(result: Any, library: str) -> Any:
    """Results that depend on no traced number are still arrays of the QNode's interface."""
    if isinstance(result, tuple):
        return tuple(_as_arrays(each, library) for each in result)
    is_plain = type(result) is np.ndarray or isinstance(result, np.generic)
    return qml.math.asarray(result, like=library) if is_plain else result


def _gradients(total: Any, leaves: list[Tensor]) -> list[np.ndarray]:
    """PennyLane's gradients are the complex conjugates of torch's."""
    if not total.requires_grad:
        return [np.zeros(leaf.shape)[()] for leaf in leaves]
    grads = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
    return [grad.conj().numpy(force=True)[()] for grad in grads]


@torch.enable_grad()
def _jacobians(result: Tensor, leaves: list[Tensor]) -> list[np.ndarray]:
    """For each leaf, an array with the result's axes and then the leaf's."""
    if result.is_complex():
        parts = _jacobians(result.real, leaves), _jacobians(result.imag, leaves)
        return [real + 1j * imaginary for real, imaginary in zip(*parts, strict=True)]
    by_leaf = zip(*(_gradients(entry, leaves) for entry in result.flatten()), strict=True)
    return [np.reshape(rows, (*result.shape, *np.shape(rows[0]))) for rows in by_leaf]
