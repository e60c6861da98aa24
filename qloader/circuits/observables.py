"""Expectations of Pauli words, and of their weighted sums.

An engine finds a word in one pass over the states. But words that flip the same bits all read the
same entries of ρ, and differ only in their signs. So where there are many, and for density matrices
and shots, one Walsh-Hadamard transform of those entries gives them all.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce

import numpy as np
import torch
from torch import Tensor

from qloader.circuits.arguments import parse_word
from qloader.circuits.building import PROBABILITIES, Ending
from qloader.circuits.constants import on_device, table
from qloader.circuits.final import Final
from qloader.circuits.results import entries, measured
from qloader.circuits.shots import counts, require_shots
from qloader.primitives.bits import parity
from qloader.primitives.steps import Word

_MANY = 40  # words that take an engine as long as the transform does
_SMALL = 1 << 17  # signs, of all words for all entries
_CHUNK = 5  # bits of the transform in one matrix product

Words = tuple[str, ...]
Letters = dict[int, str]  # the Pauli letter on each of some qubits
Kind = tuple[int, int]  # the bits that a word flips, and whether it has an odd number of Y


def expectations(
    final: Final, words: Words, sizes: tuple[int, ...] | None, shots: int | None,
    weights: Tensor | np.ndarray | None = None,
) -> Tensor:  # fmt: skip
    """Each observable is the weighted sum of the next `sizes[k]` words, or else a word."""
    errors, device = final.misreadings, final.device
    factors = None if weights is None else on_device(weights, device)
    if shots is None and (errors is None or errors.shape[1:] == (1, 1)):
        batches = by_flips(words, final.n, final.structure.is_big_endian, final.is_mixed)
        read: Callable[[Final, _WordBatch], Tensor] = _exact
        if errors is not None:  # each of a word's bits may turn its sign
            shrunk = (1 - 2 * errors[:, 0]) ** table(_lengths, device, words, final.n)
            factors = shrunk if factors is None else factors * shrunk
    else:
        require_shots(final.rows, shots or 0, device)
        batches, read = _by_basis(words, final.n), partial(_measured, shots=shots)
    final = final.settled() if batches[1:] else final
    if sizes == (len(words),) and factors is not None and factors.ndim == 1:
        first, *others = (_total(read(final, batch), batch, factors) for batch in batches)
        return sum(others, first).to(final.dtype.to_real())
    result, *others = (_columns(read(final, batch), batch) for batch in batches)
    if others:
        result = torch.cat([part.double() for part in (result, *others)], 1)
        result = result.index_select(1, table(_order, device, batches))
    if factors is not None:
        result = result.double() * factors
    if sizes is not None:
        sums = result.new_zeros(result.shape[0], len(sizes))
        result = sums.index_add(1, table(_owners, device, sizes), result)
    return result if final.structure.is_double else result.float()


@dataclass(eq=False)
class _WordBatch:
    """Words that are found together, and their numbers among all the words."""

    numbers: list[int]
    words: list[Word]
    ending: Ending | None = None

    def __post_init__(self) -> None:
        self.kinds = tuple(dict.fromkeys(map(_kind, self.words)))


def _exact(final: Final, batch: _WordBatch) -> Tensor:
    """The engine's `(rows, words)` expectations, or else `(rows, kinds, 2**n)` entries of ρ."""
    if batch.ending:
        return final.read(batch.ending)
    if final.is_mixed:
        return entries(final.read(Ending()), final.n, batch.kinds)
    ((flips, is_odd),) = batch.kinds
    if not flips:
        return final.read(Ending(PROBABILITIES))[:, None]
    states, index = final.read(Ending()), torch.arange(1 << final.n, device=final.device)
    products = states * states.index_select(1, index ^ flips).conj()
    return (products.imag if is_odd else products.real)[:, None]


def _measured(final: Final, batch: _WordBatch, shots: int | None) -> Tensor:
    """The diagonal of ρ in the batch's basis, as it is read."""
    assert batch.ending is not None
    chances = measured(final, batch.ending.front, batch.ending.basis)
    return (chances if shots is None else counts(chances, shots) / shots)[:, None]


def _columns(found: Tensor, batch: _WordBatch) -> Tensor:
    """Each word's expectation."""
    if found.ndim == 2:
        return found
    size = int(found.shape[2])
    if len(batch.kinds) * size * len(batch.words) <= _SMALL:  # then one product is the quickest
        return found.flatten(1).double() @ table(_sign_matrix, found.device, batch, size)
    places = table(_places, found.device, batch, size)
    return _walsh(found).flatten(1).index_select(1, places) * table(_phases, found.device, batch)


def _total(found: Tensor, batch: _WordBatch, weights: Tensor) -> Tensor:
    """The words' weighted sum. The transform is symmetric, so the weights take it for all rows."""
    device = found.device
    if len(batch.numbers) < len(weights):
        weights = weights.index_select(0, table(_numbers, device, batch))
    if found.ndim == 3:
        _, kinds, size = found.shape
        terms = weights * table(_phases, device, batch)
        spread = terms.new_zeros(kinds * size).index_add(
            0, table(_places, device, batch, int(size)), terms
        )
        weights = _walsh(spread.view(kinds, size)).flatten()
    return found.flatten(1).double() @ weights.double()[:, None]


def _walsh(tables: Tensor) -> Tensor:
    """Σ_b (-1)^|b & s| · tables[..., b] for each s. Neither autocast nor TF32 touches float64."""
    n = int(tables.shape[-1]).bit_length() - 1
    tables, chunks = tables.double(), -(-n // _CHUNK)
    for bits in ((n + k) // chunks for k in range(chunks)):  # the lowest bits become the highest
        signs = table(_signs, tables.device, bits)
        tables = (tables.unflatten(-1, (1 << n - bits, 1 << bits)) @ signs).mT.flatten(-2)
    return tables


@lru_cache(maxsize=256)
def by_flips(words: Words, n: int, is_big_endian: bool, is_mixed: bool) -> tuple[_WordBatch, ...]:
    masks = [_masks(word, n, range(n)[:: -1 if is_big_endian else 1]) for word in words]
    if is_mixed:
        return (_WordBatch([*range(len(words))], masks),)
    by_kind = defaultdict(list)
    for number, word in enumerate(masks):
        by_kind[_kind(word)].append(number)
    many = [numbers for numbers in by_kind.values() if len(numbers) > _MANY and n > 1]
    batches = [_WordBatch(numbers, [masks[k] for k in numbers]) for numbers in many]
    if few := sorted(set(range(len(words))).difference(*many)):
        batches.append(_WordBatch(few, [], Ending(tuple(masks[k] for k in few))))
    return tuple(batches)


def join_basis(bases: list[Letters], word: Letters) -> int:
    """Add a word to the first basis that it fits, or as a new one, and return that one's number.

    Words that have the same letter on each shared qubit are read from one measurement.
    """
    for number, basis in enumerate(bases):
        if all(basis.get(qubit, letter) == letter for qubit, letter in word.items()):
            basis.update(word)
            return number
    bases.append(dict(word))
    return len(bases) - 1


@lru_cache(maxsize=256)
def _by_basis(words: Words, n: int) -> tuple[_WordBatch, ...]:
    bases: list[Letters] = []
    members = defaultdict(list)
    for number, word in enumerate(words):
        letters, qubits = parse_word("expectations", word, n)
        members[join_basis(bases, dict(zip(qubits, letters, strict=True)))].append(number)
    batches: list[_WordBatch] = []
    for chosen, numbers in zip(bases, members.values(), strict=True):
        qubits = tuple(sorted(chosen))
        bits = {qubit: bit for bit, qubit in enumerate(qubits)}
        masks = [_masks(words[k], n, bits) for k in numbers]
        ending = Ending(PROBABILITIES, qubits, "".join(map(chosen.__getitem__, qubits)))
        batches.append(_WordBatch(numbers, [Word(0, f | s) for f, s in masks], ending))
    return tuple(batches)


def _masks(word: str, n: int, bits: Sequence[int] | dict[int, int]) -> Word:
    letters = list(zip(*parse_word("expectations", word, n), strict=True))
    return Word(*(sum(1 << bits[q] for p, q in letters if p in kind) for kind in ("XY", "YZ")))


def _kind(word: Word) -> Kind:
    return word.flips, parity(word.flips & word.signs)


def _signs(bits: int) -> np.ndarray:
    return reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * bits)


def _places(batch: _WordBatch, size: int) -> np.ndarray:
    numbers = {kind: k for k, kind in enumerate(batch.kinds)}
    return np.array([numbers[_kind(word)] * size + word.signs for word in batch.words])


def _sign_matrix(batch: _WordBatch, size: int) -> np.ndarray:
    """The columns of the transform that the batch's words need, with their phases."""
    index, places = np.arange(len(batch.kinds) * size)[:, None], _places(batch, size)
    signs = (-1.0) ** np.bitwise_count(index & places & size - 1)
    return signs * (index // size == places // size) * _phases(batch)


def _numbers(batch: _WordBatch) -> np.ndarray:
    return np.array(batch.numbers)


def _phases(batch: _WordBatch) -> np.ndarray:
    """With y letters Y, the real part of i^y · z is one of z's two parts, times this sign."""
    return np.array([(1.0, -1.0, -1.0, 1.0)[(f & s).bit_count() % 4] for f, s in batch.words])


def _order(batches: tuple[_WordBatch, ...]) -> np.ndarray:
    return np.argsort([number for batch in batches for number in batch.numbers])


def _lengths(words: Words, n: int) -> np.ndarray:
    return np.array([len(parse_word("expectations", word, n)[1]) for word in words])


def _owners(sizes: tuple[int, ...]) -> np.ndarray:
    return np.repeat(np.arange(len(sizes)), sizes)
