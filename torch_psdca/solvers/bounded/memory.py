"""The memory of a run with bounded neurons. It keeps all features, or works in chunks of rows."""

from dataclasses import dataclass

from torch_psdca.core.sizes import NUMBERS_AT_ONCE
from torch_psdca.data.memory import Budget
from torch_psdca.network.neurons import kind_of
from torch_psdca.solvers.bounded.feature_maps import Autograd, Chunked, ClosedForm, FeatureMap


@dataclass(frozen=True)
class BoundedBudget(Budget):
    """`stores_gradients` is whether the sampler has one for each row and particle, like SAGALD."""

    stores_gradients: bool = False

    # These are at an epoch's peak with MALA, which takes the most. `benchmarks/memory.py` measures
    # them.
    feature_arrays = 7.5  # Arrays of n × M.
    particle_arrays = 18  # Arrays of M × p.
    bytes_an_input = 16  # The private copy of an input, and its rotation.
    kernel_chunks = 4  # Transport's preconditioner may be as large as so many chunks.

    def estimate(self, rows: int) -> int:
        chunk = self._chunk(rows)
        numbers = self._all_features(rows) if chunk is None else self.chunk_arrays * chunk
        return self.fixed_bytes(rows) + self._feature_bytes(numbers)

    def fixed_bytes(self, rows: int) -> int:
        model = self.model
        by_row = self.bytes_an_input * model.in_features + self.dual_bytes_a_row
        if self.stores_gradients:
            stored: int = model.particles.shape[1]
            if kind_of(model.neuron).closed_form:  # One number stands for the input weights'.
                stored -= model.in_features
            by_row += self.particles * stored * model.particles.element_size()
        return self.particle_arrays * self.particle_bytes + rows * by_row

    def further_advice(self) -> str:
        sampler = (
            ", or use SVRGLD in place of SAGALD and its table" if self.stores_gradients else ""
        )
        return f'{sampler}. With neuron="relu" the rows can stay on disk'

    def chunked(self, whole: Autograd | ClosedForm) -> FeatureMap:
        """This map if all its features can be kept, and else one that works in chunks."""
        rows = len(whole.inputs)
        chunk = self._chunk(rows)
        if chunk is None:
            return whole
        columns = min(self.kernel_chunks * chunk // rows, self.particles // 4)
        return Chunked(whole, chunk, max(Chunked.columns, columns))

    def _chunk(self, rows: int) -> int | None:
        """The particles × rows in a chunk, or None if all the features can be kept."""
        free = self.allowed_bytes - self.fixed_bytes(rows)
        numbers = min(self.largest_chunk, int(free // self._feature_bytes(self.chunk_arrays)))
        if self.limit is None:  # The default is a preference, and no reason to crawl.
            numbers = max(numbers, NUMBERS_AT_ONCE)
        numbers = max(numbers, self.particles)
        whole = self._all_features(rows)
        if self._feature_bytes(whole) <= free or whole <= self.chunk_arrays * numbers:
            return None
        return numbers

    def _all_features(self, rows: int) -> float:
        return self.feature_arrays * rows * self.particles

    def _feature_bytes(self, numbers: float) -> int:
        """A built-in neuron's outputs share their activations."""
        outputs = 1 if kind_of(self.model.neuron).closed_form else self.model.out_features
        return int(numbers * outputs * self.model.particles.element_size())
