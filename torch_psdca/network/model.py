"""The two-layer mean-field network."""

import copy
import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_psdca.arguments import count, positive
from torch_psdca.core.precision import HALVES, at_least_float32, with_float64
from torch_psdca.core.sparse import Inputs, SparseRows, dense, is_sparse
from torch_psdca.network import contributions, folded, misuse, relevance
from torch_psdca.network.description import adopt_description, describe
from torch_psdca.network.folded import Folded, without_copies
from torch_psdca.network.neurons import NAMED, BuiltIn, Neuron, evaluate, kind_of, resolve_neuron
from torch_psdca.network.order import InOrder, in_order
from torch_psdca.network.sequential import sequential
from torch_psdca.network.sizing import default_particles, require_few_outputs
from torch_psdca.network.stand_ins import WithStandIns
from torch_psdca.network.standardisation import Standardisation, exact_dtype
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.frames import Names, row_count

# Rows × particles, or rows × inputs, in `forward`. Fewer take less memory, in more calls.
EVALUATED_AT_ONCE = 2**24
ENCODING_ARRAYS = 4  # Of a chunk's inputs, while a table is encoded.
MOST_PARAMETERS = 2**31  # Training would take over 140 GiB for these.
HALF_BLUR = 0.25  # Inputs in half precision may be spaced by this share of a column's spread.


class MeanFieldNet(WithStandIns):
    """`scale` times the weighted mean of `num_particles` neurons.

    With a bounded neuron, outputs lie within ±`scale`. At scale 1 a logistic model's probabilities
    then stay between 0.27 and 0.73.

    Args:
        in_features: The numbers in one input. Inputs such as images are flattened.
        out_features: K, the numbers in one output.
        num_particles: M, the width of the hidden layer.
        neuron: `"relu"` or a `Readout`, whose output weights are solved for, or a bounded neuron:
            `"tanh"` (the default for one output), `"gated"` (the default for several), or an
            object with `num_parameters(in_features, out_features)` that maps particles `[M, p]`
            and inputs `[n, d]` to `[M, n]` or `[M, n, K]`, within ±1.
        scale: R, the factor on the outputs. With `"auto"` the optimizer takes it from the data,
            with the centre and spread of the inputs and targets. The model maps raw to raw. None
            is `"auto"`, unless the first optimizer is given a λ, and then 1.

    Attributes:
        particles: θ, `[M, p]`. A row of a built-in neuron is w, b and then any output
            weights or gates.
        log_weights: `[M]`. The weights r are its softmax.
        scale: R, a float. Under `"auto"` it is that of the standardised outputs.
    """

    log_weights: Tensor
    standardisation: Standardisation | None
    _signature: Tensor  # Of the particles that an optimizer last wrote, or 0.
    _initial_particle: Tensor  # A buffer, so that DistributedDataParallel copies it too.
    _columns: Columns
    _levels: tuple[float, ...] = ()  # Those of the outputs, if they are quantiles.
    _is_copy = False  # A copy's particles may have been averaged since they were written.
    _lacks_backbone = False  # Its optimizer knows of no trainable layers before it.
    _awaits_step = False  # It has an optimizer, which has not yet written to it.
    _is_served = False  # It is done training, in float32, and is asked again and again.
    _has_open_scale = False  # It was given no scale, and has not been trained.
    _has_fixed_scale = False  # An optimizer chooses its standardisation, but not its scale.

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        num_particles: int = 1000,
        neuron: str | Neuron | None = None,
        scale: float | Literal["auto"] | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = count("in_features", in_features)
        self.out_features = count("out_features", out_features)
        self.num_particles = count("num_particles", num_particles)
        self._has_open_scale = scale is None
        is_automatic = scale is None or (isinstance(scale, str) and scale == "auto")
        self.scale = 1.0 if is_automatic else positive('scale, unless it is "auto",', scale)
        self.neuron = resolve_neuron(neuron, self.out_features)
        width = self.neuron.num_parameters(self.in_features, self.out_features)
        shape = (self.num_particles, count("the neuron's num_parameters", width))
        if math.prod(shape) > MOST_PARAMETERS:
            raise ValueError(
                f"num_particles={shape[0]:,} of {shape[1]:,} parameters each are more than the "
                f"{MOST_PARAMETERS:,} parameters that a model may have"
            )
        particles = torch.randn(shape, device=device, dtype=dtype).div_(math.sqrt(width))
        self.particles = nn.Parameter(particles)
        self.register_buffer("log_weights", particles.new_zeros(self.num_particles))
        self.register_buffer("_initial_particle", particles[0].clone(), persistent=False)
        self._columns = Columns()
        self._register_description()
        self.standardisation = self._blank_standardisation() if is_automatic else None

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Tensor], *, neuron: str | Neuron | None = None
    ) -> "MeanFieldNet":
        """Rebuild a model from its `state_dict`. Only a user's own neuron must be passed."""
        if "particles" not in state:
            raise ValueError(f"this is not a MeanFieldNet's state_dict: its keys are {list(state)}")
        particles = state["particles"]
        if "layout" in state:
            inputs, outputs, code = state["layout"].round().long().tolist()
        else:
            inputs = particles.shape[1] - 1
            outputs = 1
            code = NAMED["tanh"].code
            warnings.warn(
                "this state_dict is from a release that stored no scale or sizes. It is taken to "
                "have scale=1 and one tanh output, as the MNIST command's has. For any other, "
                "build the model with its arguments and call load_state_dict",
                stacklevel=2,
            )
        if neuron is None and not code:
            raise ValueError("this state_dict is of a model with its own neuron. Pass it as neuron")
        neuron = neuron or {kind.code: kind for kind in NAMED.values()}[code]
        with torch.random.fork_rng(devices=[]):
            model = cls(
                inputs,
                outputs,
                num_particles=len(particles),
                neuron=neuron,
                scale=1.0,
                device="cpu",
                dtype=particles.dtype,
            )
        model.to(particles.device).load_state_dict(state)
        return model

    @classmethod
    def for_data(
        cls,
        x: Any,
        out_features: int = 1,
        *,
        num_particles: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> "MeanFieldNet":
        """A ReLU model with `scale="auto"` that takes rows like those of `x` as they are.

        `x` is a data frame, an array or a tensor. Its columns may hold numbers, text, categories,
        dates and missing values. The optimizer chooses their encoding, on its own rows. By default
        `num_particles` grows with the rows of `x`.
        """
        require_few_outputs(count("out_features", out_features))
        columns = Columns.of(x)
        if num_particles is None:
            num_particles = default_particles(row_count(x), out_features)
        model = cls(
            x.shape[1] if columns.kinds is None else len(columns.kinds),
            out_features,
            num_particles=num_particles,
            neuron="relu",
            scale="auto",
            device=device,
            dtype=dtype,
        )
        model._columns = columns
        if columns.kinds and model.standardisation is not None:
            model.standardisation.await_encoding()
        return model

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `[batch, in_features]` to `[batch, out_features]`."""
        rows = as_rows(self, inputs)
        if not self._awaits_step:
            return in_order(self._raw(rows), self._levels)
        # Raw rows can overflow half precision, and a GradScaler would then skip every step.
        with torch.autocast(rows.device.type, enabled=False):
            return self._raw(rows)

    def _raw(self, rows: Inputs) -> Tensor:
        """From raw inputs to raw outputs."""
        if self.standardisation is None:
            return self._standard(rows)
        maps = self._maps
        if rows.dtype in HALVES and not torch.compiler.is_compiling():
            self._require_digits(rows)
        if maps.encoding is None and self._columns.kinds:  # No optimizer has seen the data yet.
            rows = dense(rows).nan_to_num().tanh().to(maps.input_factor)
        return maps.outputs(self._standard(rows, maps) + maps.intercept)

    @property
    def _maps(self) -> Standardisation:
        """The standardisation, or one that changes nothing."""
        maps = self.standardisation
        return self._blank_standardisation() if maps is None or maps.awaits_encoding else maps

    def _require_digits(self, rows: Inputs) -> None:
        """Under autocast the rows come from a backbone, and are as precise as it can make them."""
        if torch.is_autocast_enabled(rows.device.type):
            return
        blurred = self._maps.blurred_columns(rows.dtype, HALF_BLUR)
        if blurred:
            raise ValueError(
                f"{rows.dtype} cannot hold the values of column {blurred[0]} (counted from 0). "
                "Give the model its inputs in float32 or float64, even if it is in half precision"
            )

    def to_tensor(self, x: Any) -> Tensor:
        """A table as numbers, with text as codes, for `to_sequential()` and what it exports to.

        It is in float64, which the codes need, if the model encodes its columns.
        """
        dtype = torch.float64 if self._columns.kinds else self.particles.dtype
        return dense(as_rows(self, x)).to(dtype)

    def relevance(self) -> Tensor:
        """Each input column's share in the model, `[columns]`. The shares sum to 1."""
        maps = self._maps
        neuron = kind_of(self.neuron)
        changes = partial(relevance.of_any_network, self._standard)
        if isinstance(neuron, BuiltIn):
            changes = partial(relevance.of_built_in, neuron, *self._layers())
        return relevance.relevance(changes, maps, self.in_features).to(self.particles)

    @torch.no_grad()
    def contributions(self, x: Any) -> Tensor:
        """What each column adds to each row's outputs, `[rows, columns, outputs]`.

        A row's contributions sum to its outputs minus one baseline, which all rows share.
        """
        neuron = kind_of(self.neuron).built_in("contributions")
        device = with_float64(self.particles.device)
        maps = copy.deepcopy(self._maps).to(device)
        heads, gates = (layer.to(device) for layer in self._layers())
        rows = as_rows(self, x).to(device)
        found = contributions.of_columns(neuron, heads, gates, maps, rows, self._levels)
        return found.to(self.particles.device, maps.output_spread.dtype)

    def to_sequential(self) -> nn.Sequential:
        """The same function, as stock layers that share nothing with this model."""
        heads, gates = built_in_layers(self)
        weights = self.log_weights.detach().cpu().double().softmax(0)
        last = nn.functional.pad((gates * weights[:, None]).T, (0, 1))
        if self.standardisation is not None:
            last[:, -1] += self.standardisation.intercept.to(last)
        return stock_layers(self, heads, last)

    def _layers(self) -> tuple[Tensor, Tensor]:
        """A built-in neuron's w and b, and its gates times the weights and the scale."""
        heads, gates = _split(self, at_least_float32(self.particles.detach()))
        weights = at_least_float32(self.log_weights.detach()).softmax(0)
        return without_copies(heads, gates * weights[:, None])

    def _standard(self, rows: Inputs, maps: Standardisation | None = None) -> Tensor:
        """The standardised outputs, without the intercept. With `maps`, the rows are still raw."""
        particles = self.particles
        outputs = partial(self._outputs, maps)
        values = rows if isinstance(rows, Tensor) else rows.values
        # A compiled graph must hold for every batch size, and torch.func refuses checkpointing.
        if _is_traced(values.view_as(values), particles, self.log_weights):
            return outputs(rows, particles, self.log_weights)
        if not self._is_served:
            self._warn_of_misuse(values)
        if maps is not None and self._gains_by_folding(values, len(rows), maps):
            with torch.inference_mode():  # It spares each operation a fifth of its overhead.
                found = self._folded(maps)(rows.to(exact_dtype(rows.dtype, particles.dtype)))
            return found.clone()
        length = max(1, EVALUATED_AT_ONCE // max(self.num_particles, dense_width(self, rows, maps)))
        if len(rows) <= length:
            return outputs(rows, particles, self.log_weights)
        # The backward pass makes each chunk's features again, or autograd would keep them all.
        chunk = partial(checkpoint, outputs, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([chunk(part, particles, self.log_weights) for part in rows.split(length)])

    def _gains_by_folding(self, values: Tensor, rows: int, maps: Standardisation) -> bool:
        needs_gradients = self.particles.requires_grad or values.requires_grad
        if maps.encoding is None or (needs_gradients and torch.is_grad_enabled()):
            return False
        is_cast = torch.is_autocast_enabled(values.device.type)
        is_precise = self.particles.dtype not in HALVES and self.particles.device.type != "mps"
        is_plain = isinstance(self.neuron, BuiltIn) and is_precise and not is_cast
        return is_plain and (self._is_served or rows >= folded.FEWEST_ROWS)

    def _folded(self, maps: Standardisation) -> Folded:
        neuron = kind_of(self.neuron).built_in("folding")

        def fold(table_dtype: torch.dtype) -> Folded:
            return Folded(maps, neuron, *self._layers(), table_dtype)

        if not self._is_served:
            return fold(self.particles.dtype)
        tensors = self.particles, self.log_weights
        return folded.kept(self, tensors, (self.scale, maps), partial(fold, torch.float32))

    def _warn_of_misuse(self, rows: Tensor) -> None:
        parameter = misuse.parameter_behind(rows) if self._lacks_backbone else None
        if parameter is not None:
            self._lacks_backbone = False
            misuse.watch(self, parameter)
            warnings.warn(
                "gradients flow into this MeanFieldNet's inputs from trainable layers, but PSDCA "
                "keeps fitting it to the inputs that it was first given. Pass those layers as "
                "backbone, with the raw rows as data, or freeze them",
                stacklevel=2,
            )
        can_be_read = not self.particles.is_meta
        if (
            self._is_copy
            and can_be_read
            and misuse.differs_from_signature(self.particles, self._signature)
        ):
            self._is_copy = False
            warnings.warn(
                "this copy of a MeanFieldNet has particles that PSDCA did not write. If it is "
                "an average over epochs, such as AveragedModel makes, it is wrong: a row holds "
                "another particle in each epoch. Average the predictions, or end with fit",
                stacklevel=2,
            )

    def _outputs(
        self, maps: Standardisation | None, rows: Inputs, particles: Tensor, log_weights: Tensor
    ) -> Tensor:
        rows = (rows if maps is None else maps.inputs(rows)).to(particles.dtype)
        features = evaluate(kind_of(self.neuron), particles, rows, self.out_features, self.scale)
        return features.combine(log_weights.softmax(0)).contiguous()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_particles={self.num_particles}, neuron={self.neuron!r}, scale={self.scale}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._is_copy = True
        self._lacks_backbone = False
        if not isinstance(state.get("_columns"), Columns):  # Format 3 had only their names.
            self._columns = Columns(names=state.get("_columns"))
        if "_signature" not in self._buffers:  # In format 2, models did not describe themselves.
            self._register_description()

    def _register_description(self) -> None:
        self.register_module("standardisation", None)
        self.register_buffer("_signature", self.log_weights.new_zeros(()), persistent=False)
        self.register_state_dict_post_hook(describe)
        self.register_load_state_dict_pre_hook(adopt_description)

    def _blank_standardisation(self) -> Standardisation:
        like = at_least_float32(self.log_weights)
        return Standardisation(self.in_features, self.out_features, like)

    # A `state_dict` describes the model under the next three names and `scale`.
    # `torch.distributed.checkpoint` looks up each key as an attribute, and loads only those that a
    # module gives as its own buffers.

    @property
    def layout(self) -> list[int]:
        return [self.in_features, self.out_features, kind_of(self.neuron).code]

    @property
    def columns(self) -> Names:
        return self._columns.names

    @property
    def quantiles(self) -> tuple[float, ...]:
        return self._levels

    def _stand_ins(self) -> dict[str, Tensor]:
        names = ["scale", "layout"]
        if self._columns != Columns():
            names.append("columns")
        if self._levels or (self.standardisation and self.standardisation.awaits_encoding):
            names.append("quantiles")
        return {name: self.log_weights.new_empty(0) for name in names}


# Pickles up to format 4 name the two hooks so.
_describe = describe
_adopt_description = adopt_description


def _is_traced(*tensors: Tensor) -> bool:
    """Whether a graph is being recorded, or any of these is inside a transform of `torch.func`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return any(torch.func.debug_unwrap(tensor, recurse=False) is not tensor for tensor in tensors)


def as_rows(model: MeanFieldNet, inputs: Any) -> Inputs:
    """Whatever the model takes, as `[batch, in_features]`."""
    if not isinstance(inputs, (Tensor, SparseRows)) or is_sparse(inputs):
        inputs = _placed(model, model._columns.codes(inputs, "the input"))
    elif isinstance(inputs, Tensor) and not _is_traced(inputs):
        if inputs.device.type == "mps" and (model._columns.kinds or not inputs.is_floating_point()):
            inputs = _placed(model, inputs)
        inputs = model._columns.of_tensor(inputs)
    if inputs.ndim == 0 or math.prod(inputs.shape[1:]) != model.in_features:
        raise ValueError(
            f"expected inputs of shape [batch, {model.in_features}], got {list(inputs.shape)}"
        )
    rows: Inputs = inputs
    return rows if isinstance(rows, SparseRows) else rows.reshape(-1, model.in_features)


def _placed(model: MeanFieldNet, rows: Any) -> Any:
    """Where they can have float64, if a standardisation may need its digits."""
    like = model.particles
    return rows.to(like if model.standardisation is None else with_float64(like.device))


def dense_width(model: MeanFieldNet, rows: Inputs, maps: Standardisation | None) -> int:
    """The numbers that each of these rows becomes on its way through `maps` to the neuron."""
    takes_sparse = isinstance(rows, SparseRows) and kind_of(model.neuron).closed_form
    if takes_sparse and (maps is None or maps.keeps_sparse()):
        return 0
    if maps is None or maps.encoding is None:
        return rows.shape[1]
    return ENCODING_ARRAYS * len(maps.input_factor)


def built_in_layers(model: MeanFieldNet) -> tuple[Tensor, Tensor]:
    """Each particle's w and b, and its gates times the scale, in float64 on the CPU."""
    return _split(model, model.particles.detach().cpu().double())


def _split(model: MeanFieldNet, particles: Tensor) -> tuple[Tensor, Tensor]:
    neuron = kind_of(model.neuron).built_in("a form in stock layers")
    tail_width = neuron.num_parameters(0, model.out_features) - 1  # With no inputs, all but b.
    heads, tails = particles.tensor_split([particles.shape[1] - tail_width], 1)
    return heads, model.scale * neuron.gates(tails)


def is_trained(model: MeanFieldNet) -> bool:
    """Whether training or loading has changed the model since it was built."""
    if model.standardisation is not None:  # Without its units, the particles mean nothing.
        return model.standardisation.is_filled
    initial = model._initial_particle
    if initial.is_meta or model.log_weights.any() or len(initial) != model.particles.shape[1]:
        return True
    return not torch.allclose(model.particles[0].to(initial), initial)


def with_particles(model: MeanFieldNet, particles: Tensor, log_weights: Tensor) -> MeanFieldNet:
    """A copy of the model that holds these in place of its own."""
    particles = particles.clone() if particles.is_inference() else particles
    replaced = {id(model.particles): nn.Parameter(particles), id(model.log_weights): log_weights}
    result = copy.deepcopy(model, replaced)
    result.num_particles = len(particles)
    result._signature = torch.zeros_like(model._signature)
    return result


def standard_outputs(model: MeanFieldNet, rows: Inputs) -> Tensor:
    """From standardised inputs to standardised outputs."""
    maps = model.standardisation
    return model._standard(rows) + (0 if maps is None else maps.intercept)


def columns_of(model: MeanFieldNet) -> Columns:
    return model._columns


def mark_written(model: MeanFieldNet, columns: Columns, levels: tuple[float, ...]) -> None:
    """An optimizer has written the particles, for these columns and any quantiles."""
    model._signature = misuse.signature(model.particles)
    model._columns = columns
    model._levels = levels
    model._has_open_scale = False
    model._awaits_step = False
    model._is_served = False


def for_serving(model: MeanFieldNet) -> MeanFieldNet:
    """Freezes it in float64, where a row's prediction does not depend on the rows beside it."""
    with torch.inference_mode(False):  # Only other tensors tell when they have been changed.
        served = model.cpu().double().requires_grad_(False)
    served._is_served = True
    return served


def settle_scale(model: MeanFieldNet, has_lambda: bool) -> bool:
    """For a new optimizer: a λ leaves an open scale at 1. Returns whether the scale is open."""
    if model._has_open_scale:
        model.standardisation = None if has_lambda else model._blank_standardisation()
    return model._has_open_scale


def fix_scale(model: MeanFieldNet, scale: float | None) -> None:
    """Give an automatic model this R, which its optimizer keeps. None lets it choose again."""
    model._has_fixed_scale = scale is not None
    if scale is not None:
        model.scale = float(scale)


def fixed_scale(model: MeanFieldNet) -> float | None:
    return model.scale if model._has_fixed_scale else None


def expect_gradients(model: MeanFieldNet, from_layers: bool) -> None:
    """Whether its optimizer knows of trainable layers before it. If not, they get a warning."""
    model._lacks_backbone = not from_layers
    misuse.watch(model, None)
    model._awaits_step = not is_trained(model)


def stock_layers(model: MeanFieldNet, heads: Tensor, last: Tensor) -> nn.Sequential:
    """The model's maps and activation around these standardised layers."""
    activation = kind_of(model.neuron).built_in("a form in stock layers").layer()
    maps = model.standardisation and model._maps
    like = model.particles if maps is None else maps.input_factor
    layers = sequential(heads, activation, last, maps, like)
    return layers.append(InOrder(model._levels)) if len(model._levels) > 1 else layers
