"""Qiskit Machine Learning's two networks, which run a whole batch as one `Circuit`."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import Operator, SparseObservable, SparsePauliOp
from qiskit_machine_learning import neural_networks
from torch import Tensor

from qloader.circuits import Circuit
from qloader.errors import InputError, whole_number
from qloader.frameworks.qiskit.reading import positions
from qloader.frameworks.qiskit.translation import Translation

_AMPLITUDES = 1 << 22  # in the states of those columns or rows of a Jacobian that run together

Array = np.ndarray | None


class _Simulated:
    """What both networks share. They differ in what `_read` takes from a circuit."""

    # Qiskit's base classes provide these.
    circuit: QuantumCircuit
    input_params: Sequence[Parameter]
    weight_params: Sequence[Parameter]
    input_gradients: bool
    output_shape: tuple[int, ...]
    sparse: bool

    def _translate(
        self, shown: Sequence[int], shots: int | None, noise: Any, settings: dict[str, Any]
    ) -> None:
        circuit, groups = self.circuit.copy(), (self.input_params, self.weight_params)
        circuit.global_phase = 0  # no result shows it, and a transpiler leaves a long expression
        self.shots = None if shots is None else whole_number("shots", shots, 1)
        self._model = Translation(
            circuit, groups, noise, {"dtype": torch.cdouble} | settings, shown
        )

    def _read(self, circuit: Circuit, shots: int | None) -> Tensor:
        raise NotImplementedError

    def _forward(self, input_data: Array, weights: Array) -> Any:
        with torch.no_grad():
            outputs = self._read(self._model(*_tensors(input_data, weights)), self.shots)
        return self._as_array(outputs)

    def _backward(self, input_data: Array, weights: Array) -> tuple[Any, Any]:
        x, w = _tensors(input_data, weights)
        count = x.shape[1] if self.input_gradients else 0
        if not count + len(w):
            return None, None

        def outputs(values: Tensor) -> Tensor:
            own_x, own_w = values.split([count, len(w)], 1)
            return self._read(self._model(own_x if count else x, own_w), None)

        values = torch.cat([x[:, :count], w.expand(len(x), -1)], 1)
        jacobian = _jacobian(outputs, values, prod(self.output_shape), self._model.width)
        for_inputs, for_weights = map(self._as_array, jacobian.split([count, len(w)], 2))
        return for_inputs if count else None, for_weights

    def _as_array(self, outputs: Tensor) -> Any:
        rows, _, *others = outputs.shape
        array = outputs.double().numpy(force=True).reshape(rows, *self.output_shape, *others)
        if not self.sparse:
            return array
        from sparse import COO

        return COO.from_numpy(array)


class EstimatorQNN(_Simulated, neural_networks.EstimatorQNN):
    """Qiskit Machine Learning's `EstimatorQNN`, with its arguments and shapes.

    The observables of a transpiled circuit are physical, as `apply_layout` makes them. The default
    is Z on all the original qubits.

    Args:
        shots: Estimate the outputs from this many. The default is exact, and gradients always are.
        noise: A `Noise`, or a `NoiseModel` of Qiskit Aer.
        settings: The `dtype`, `device` or `engine` of `Circuit`. The default is complex128.

    >>> from qiskit.circuit.library import real_amplitudes
    >>> circuit = real_amplitudes(2, reps=1)
    >>> x, w = circuit.parameters[:2], circuit.parameters[2:]
    >>> network = EstimatorQNN(circuit=circuit, input_params=x, weight_params=w)
    >>> network.forward([[0.0, 0.0], [0.0, 1.0]], [0.0, 0.0]).round(4)
    array([[1.    ],
           [0.5403]])
    """

    def __init__(
        self, *, circuit: QuantumCircuit, estimator: None = None, observables: Any = None,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None, gradient: None = None,
        input_gradients: bool = False, default_precision: float = 0.0, pass_manager: None = None,
        shots: int | None = None, noise: Any = None, **settings: Any,
    ) -> None:  # fmt: skip
        refuse(estimator=estimator, gradient=gradient, pass_manager=pass_manager)
        refuse(default_precision=default_precision or None)
        if observables is None:
            last = positions(circuit)[1]
            observables = SparsePauliOp.from_sparse_list(
                [("Z" * len(last), last, 1)], circuit.num_qubits
            )
        elif isinstance(observables, str | SparseObservable):  # which would pass for a list
            observables = [observables]
        super().__init__(
            circuit=circuit, input_params=input_params, weight_params=weight_params,
            observables=observables, input_gradients=input_gradients, default_precision=0.0,
        )  # fmt: skip
        sums = [_terms(each, circuit.num_qubits) for each in self.observables]
        shown = sorted({qubit for terms in sums for _, qubits, _ in terms for qubit in qubits})
        self._translate(shown, shots, noise, settings)
        self._sums = [_weighted_words(terms, self._model.physical) for terms in sums]

    def _read(self, circuit: Circuit, shots: int | None) -> Tensor:
        return circuit.expectations(self._sums, shots=shots)


class SamplerQNN(_Simulated, neural_networks.SamplerQNN):
    """Qiskit Machine Learning's `SamplerQNN`, with its arguments and shapes.

    An outcome is the number in the classical bits. Without measurements, it is the number in the
    qubits that the circuit had before any transpiling. `shots`, `noise` and `settings` are as for
    `EstimatorQNN`.

    >>> circuit = QuantumCircuit(2)
    >>> _ = circuit.ry(angle := Parameter("x"), 1)
    >>> SamplerQNN(circuit=circuit, input_params=[angle]).forward([np.pi / 2], None).round(4)
    array([[0.5, 0. , 0.5, 0. ]])
    """

    def __init__(
        self, *, circuit: QuantumCircuit, sampler: None = None,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None, sparse: bool = False,
        interpret: Callable[[int], Any] | None = None, output_shape: Any = None,
        gradient: None = None, input_gradients: bool = False, pass_manager: None = None,
        shots: int | None = None, noise: Any = None, **settings: Any,
    ) -> None:  # fmt: skip
        refuse(sampler=sampler, gradient=gradient, pass_manager=pass_manager)
        super().__init__(
            circuit=circuit, input_params=input_params, weight_params=weight_params, sparse=sparse,
            interpret=interpret, output_shape=output_shape, input_gradients=input_gradients,
        )  # fmt: skip
        self._bits = _classical_bits(circuit)
        self._translate(list(self._bits), shots, noise, settings)
        self._qubits = [self._model.physical.index(qubit) for qubit in self._bits]

    def set_interpret(
        self, interpret: Callable[[int], Any] | None = None, output_shape: Any = None
    ) -> None:
        """Change the function from an outcome to its place in the output, and that shape."""
        if interpret is None:  # Qiskit's own default is a lambda, which pickle refuses
            interpret, output_shape = int, 2**self.num_virtual_qubits
        super().set_interpret(interpret, output_shape)
        self._columns: np.ndarray | None = None

    def _read(self, circuit: Circuit, shots: int | None) -> Tensor:
        chances = circuit.probabilities(self._qubits, shots=shots)
        if self._columns is None:
            self._columns = self._interpreted()
        outputs = chances.new_zeros(len(chances), prod(self.output_shape))
        return outputs.index_add(1, torch.tensor(self._columns, device=chances.device), chances)

    def _interpreted(self) -> np.ndarray:
        """For each outcome of the measured qubits, its column in the flattened output."""
        numbers = [0]
        for mask in self._bits.values():
            numbers += [number | mask for number in numbers]
        places = np.array([*map(self.interpret or int, numbers)], np.int64)
        columns = np.arange(prod(self.output_shape)).reshape(self.output_shape)
        try:
            return columns[*places.reshape(len(numbers), columns.ndim).T]
        except (IndexError, ValueError):
            raise InputError(
                f"SamplerQNN: interpret gives outcomes up to {places.max(0)}, which do not fit the "
                f"output_shape {self.output_shape}."
            ) from None


def refuse(**arguments: Any) -> None:
    """These arguments of Qiskit's would change the results, so none may be silently ignored."""
    for name, value in arguments.items():
        if value is not None:
            advice = {
                "gradient": "Its gradients are exact.",
                "pass_manager": "For a chip, give a network pass_manager.run(circuit) and noise=.",
            }.get(name, "It is exact, unless you pass shots= or noise=.")
            raise InputError(f"qloader runs the circuit itself, so leave out {name}=. {advice}")


def _tensors(input_data: Array, weights: Array) -> tuple[Tensor, Tensor]:
    x = np.empty((1, 0)) if input_data is None else input_data
    return torch.from_numpy(x), torch.from_numpy(np.empty(0) if weights is None else weights)


def _jacobian(
    function: Callable[[Tensor], Tensor], values: Tensor, outputs: int, width: int
) -> Tensor:
    """`(rows, outputs, values)`, for a function that treats each row alone.

    Reverse mode takes a pass for each output, and forward mode one for each value. `width` is the
    number of amplitudes in a row's state.
    """
    rows, count = values.shape
    chunk = max(_AMPLITUDES // max(rows * width, 1), 1)
    if outputs <= 2 * count:
        by_output = torch.func.jacrev(lambda v: function(v).sum(0), chunk_size=chunk)
        return by_output(values).movedim(0, 1)

    def column(direction: Tensor) -> Tensor:
        return torch.func.jvp(function, (values,), (direction.expand_as(values),))[1]

    return torch.vmap(column, out_dims=2, chunk_size=chunk)(torch.eye(count, dtype=values.dtype))


def _terms(observable: Any, n: int) -> list[tuple[str, list[int], float]]:
    """The letters, physical qubits and weight of each of an observable's Pauli words."""
    if isinstance(observable, Operator):
        observable = SparsePauliOp.from_operator(observable, atol=0, rtol=0)
    elif isinstance(observable, SparseObservable):
        observable = SparsePauliOp.from_sparse_observable(observable)
    total = SparsePauliOp(observable).simplify(atol=0, rtol=0)
    if total.num_qubits != n:
        raise InputError(
            f"EstimatorQNN: an observable has {total.num_qubits} qubits, but the circuit has {n}. "
            "For a transpiled circuit, pass observable.apply_layout(circuit.layout)."
        )
    if not np.allclose(total.coeffs.imag, 0):
        raise InputError(
            "EstimatorQNN: an observable has a complex weight, so it is not Hermitian."
        )
    return [(letters, qubits, float(w.real)) for letters, qubits, w in total.to_sparse_list()]


def _weighted_words(terms: list[Any], physical: list[int]) -> dict[str, float]:
    return {
        " ".join(f"{p}{physical.index(q)}" for p, q in zip(letters, qubits, strict=True)): weight
        for letters, qubits, weight in terms
    }


def _classical_bits(circuit: QuantumCircuit) -> dict[int, int]:
    """For each measured physical qubit, the bits of an outcome that it sets."""
    # As in Qiskit, only the register of `measure_all` counts where there is one.
    of_measure_all = next((list(r) for r in circuit.cregs if r.name == "meas"), None)
    clbits = of_measure_all or circuit.clbits
    sources = {
        clbits.index(each.clbits[0]): circuit.find_bit(each.qubits[0]).index
        for each in circuit.data
        if each.name == "measure" and each.clbits[0] in clbits
    }
    # Measuring the whole chip after transpiling stands for the original qubits, in their order. But
    # a user's register with one bit for each original qubit may have been measured before
    # transpiling, so it keeps its own order.
    last, is_whole = positions(circuit)[1], sources == {k: k for k in range(circuit.num_qubits)}
    if not sources or (is_whole and (of_measure_all or len(sources) > len(last))):
        sources = dict(enumerate(last))
    masks = dict.fromkeys(sources.values(), 0)
    for bit, qubit in sources.items():
        masks[qubit] |= 1 << bit
    return masks
