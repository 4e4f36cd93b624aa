"""The prior's deviation for each group of inputs, by marginal likelihood.

Near the prior, the network is ridge regression on the features of particles drawn from it. The
evidence of that has a closed form. It is taken for the loss's quadratic form at the best constant.
Its negative logarithm is called the surprise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.deadline import Deadline
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sizes import divided_up
from torch_psdca.core.sparse import Inputs, dense
from torch_psdca.evidence.groups import GROUP_RATIOS, GroupNoise
from torch_psdca.evidence.measuring import best_constant
from torch_psdca.evidence.screening import screened
from torch_psdca.losses import RowLoss
from torch_psdca.network.neurons import Kind
from torch_psdca.solvers.automatic import TRIAL_PARTICLES, TRIAL_ROWS

LEAST_RIDGE = 3e-7  # For each row. Less is lost in the rounding of float32 features.
SCREENED_ROWS = 1000  # More find weaker inputs, in a time that grows with their cube.


class _Surprise(NamedTuple):
    """At the best ridge: the surprise up to a constant, and the share of the variance left.

    Attributes:
        nats_saved: Against the largest ridge, which fits next to nothing.
    """

    nats: float
    nats_saved: float
    unexplained: float


class _Drawn(NamedTuple):
    """Centred `features` of unit variance, `[rows, particles]`, and their rows' `responses`.

    Their noise is independent. `log_volume` is the log determinant of its covariance before that.
    """

    features: Tensor
    responses: Tensor
    log_volume: float


class Effort(NamedTuple):
    """How closely the deviations are fitted.

    Attributes:
        steps: Of Adam, at this `rate`. More let a column fall further.
        even_share: This share of the variance is spread evenly afterwards, so that weak columns can
            still be learnt.
    """

    steps: int
    rate: float
    particles: int
    even_share: float

    @staticmethod
    def for_few_rows(columns: int, of_classes: bool) -> "Effort":
        """An even share has useless columns fitted too, so beyond a few it falls as a square.

        For classes it stays, since their quadratic form misses what tells only two of them apart.
        """
        few_columns = 8
        fade = 1 if of_classes else min(few_columns / columns, 1) ** 2
        return Effort(steps=30, rate=0.3, particles=TRIAL_PARTICLES, even_share=0.05 * fade)

    @staticmethod
    def for_many_rows(rows: int) -> "Effort":
        """All the rows can tell much that a trial's few cannot, so more is left to training."""
        even_share = min(0.05 * math.sqrt(rows / TRIAL_ROWS), 0.3)
        return Effort(steps=12, rate=0.4, particles=TRIAL_PARTICLES // 2, even_share=even_share)


class Evidence:
    """For a `neuron` with output weights, on rows with this loss. It depends on no seed.

    `deviations` takes steps of Adam on logarithms: one for each group, one that they have in
    common, and one for the ridge.

    It is about what the given `predictions` leave to explain, or else the best constant.

    Attributes:
        mean_loss: Of those predictions.
        group_ratio: Where the rows come in the user's `groups`, the variance of the noise that a
            group shares, over that of a row's own.
    """

    # The logarithms' own prior is a Student's t. A wider one drops useless and weak columns, and
    # fewer degrees of freedom let a few columns stand out more.
    prior_width = 0.6
    prior_freedom = 2.0
    most_common = 1.4  # Beyond this common logarithm, the neurons are all steps.

    def __init__(
        self,
        neuron: Kind,
        loss: RowLoss,
        outputs: int,
        device: torch.device,
        effort: Effort,
        groups: Tensor | None = None,
        predictions: Tensor | None = None,
    ) -> None:
        self._effort = effort
        self._row_groups = None if groups is None else groups.to(device)
        self.group_ratio = 0.0
        self._neuron = neuron
        self._on_labels = loss.base.on_labels
        if predictions is None:
            predictions = best_constant(loss, outputs).expand(len(loss), -1)
        self.mean_loss = float(loss.value(predictions).mean())
        slopes = loss.derivative(predictions)
        self._root_weights = (loss.row_factors / loss.mean_factor).sqrt().to(device)
        responses = (slopes.to(device) / self._root_weights).nan_to_num(0, 0, 0)
        varying = responses[:, responses.any(0)]
        self._responses = varying / varying.square().mean(0).sqrt()
        # A weight makes a row count more, but unless its noise is that much less, it tells no more.
        self._rows_a_row = 1.0
        if loss.factors is not None:
            squares = (self._root_weights * self._responses).square()
            self._rows_a_row = float(squares.mean().nan_to_num().clamp(min=1))

    def fit_groups(self, inputs: Inputs) -> None:
        """Set `group_ratio` to the likeliest for these inputs."""
        if self._row_groups is None:
            return
        surprises = {}
        for self.group_ratio in GROUP_RATIOS:
            surprises[self.group_ratio] = self._surprise(inputs, factors=None).nats
        self.group_ratio = min(surprises, key=surprises.__getitem__)

    def gain(self, old: Inputs, new: Inputs, factors: Tensor | None = None) -> float:
        """Of the log evidence, from the `old` inputs to the `new`, times any `factors`."""
        before = self._surprise(old, factors=None)
        gain = before.nats - self._surprise(new, factors).nats
        # For labels the quadratic form overstates it, and more so if little is left to explain.
        return gain * before.unexplained**2 if self._on_labels else gain

    def explained(self, inputs: Inputs) -> float:
        """The log evidence for a fit to these inputs, against none."""
        return self._surprise(inputs, factors=None).nats_saved

    def screened(self, inputs: Tensor) -> Tensor | None:
        """A factor for each input, if a few stand out."""
        if not self._responses.numel():
            return None
        rows = slice(None, None, divided_up(len(inputs), SCREENED_ROWS))
        roots = self._root_weights[rows]
        centred = _centred(roots * inputs[rows].double(), roots)
        factors = screened(centred, _centred(self._responses[rows], roots))
        return None if factors is None else factors.cpu()

    def deviations(self, inputs: Tensor, groups: Tensor, steps: int, deadline: Deadline) -> Tensor:
        """A factor for each input. Those of one of the `groups` share it."""
        groups = groups.to(inputs.device)
        variances = inputs.square().mean(0)
        logs = inputs.new_zeros(int(groups.max()) + 3, requires_grad=True)
        common_index = -2
        ridge_index = -1

        def factors(even_share: float) -> Tensor:
            squares = (2 * logs[groups]).exp()
            squares = squares * (variances.sum() / (squares @ variances)).nan_to_num(1)
            own = ((1 - even_share) * squares + even_share).sqrt()
            if self._neuron.homogeneous:  # A common factor would only weigh its biases.
                return own
            return own * logs[common_index].clamp(max=self.most_common).exp()

        if not (self._responses.numel() and variances.any()):
            steps = 0
        generator = fixed_stream()
        adam = torch.optim.Adam([logs], betas=(0.7, 0.95), foreach=False)
        for step in range(steps):
            if deadline.has_passed:
                break
            with torch.enable_grad():
                features, responses, _ = self._draw(inputs, generator, factors(even_share=0))
                ridge = (2 * logs[ridge_index].double() - 1).exp() + LEAST_RIDGE * len(features)
                by_features, by_ridge = surprise_slopes(
                    features.detach(), responses, ridge.detach(), self._rows_a_row
                )
                # This has the gradient of twice the surprise, though not its value.
                surrogate = (by_features * features).sum() + by_ridge * ridge
                objective = surrogate + self._prior_surprise(logs[:ridge_index])
                (logs.grad,) = torch.autograd.grad(objective, logs)
            # The rate falls to zero over the second half of the steps.
            adam.param_groups[0]["lr"] = self._effort.rate * min(1, 2 * (1 - step / steps))
            adam.step()
        return factors(self._effort.even_share).detach().cpu()

    def _prior_surprise(self, logs: Tensor) -> Tensor:
        """Twice the negative log density, up to a constant."""
        scaled = logs.square() / (self.prior_freedom * self.prior_width**2)
        return (self.prior_freedom + 1) * scaled.log1p().sum()

    def _surprise(self, inputs: Inputs, factors: Tensor | None) -> _Surprise:
        features, responses, of_groups = self._draw(inputs, fixed_stream(), factors)
        rows = len(features)
        features = features.double()
        eigenvalues, directions = torch.linalg.eigh(features.T @ features)
        eigenvalues = eigenvalues.clamp(min=0)
        correlations = directions.T @ (features.T @ responses)
        three_a_decade = torch.logspace(0, 9, 28, device="cpu").to(eigenvalues)
        ridges = LEAST_RIDGE * rows * three_a_decade[:, None]
        explained = (eigenvalues + ridges).reciprocal() @ correlations.square()
        misfits = (responses.square().sum(0) - explained).clamp(min=1e-300)
        log_volumes = (eigenvalues / ridges).log1p().sum(1, keepdim=True)
        # The noise of labels is known, and that of real targets is at its likeliest.
        of_misfits = misfits if self._on_labels else rows * misfits.log()
        surprises = (of_misfits / self._rows_a_row + log_volumes + of_groups).sum(1) / 2
        best = int(surprises.argmin())
        unexplained = float(misfits[best].mean().nan_to_num()) / rows
        nats = float(surprises[best])
        return _Surprise(nats, nats_saved=float(surprises[-1]) - nats, unexplained=unexplained)

    def _draw(self, inputs: Inputs, generator: torch.Generator, factors: Tensor | None) -> _Drawn:
        order = torch.randperm(len(inputs), generator=generator, device="cpu")
        rows = order[:TRIAL_ROWS].to(inputs.device)
        hidden_width = self._neuron.num_parameters(inputs.shape[1], 1) - 1
        shape = (self._effort.particles, hidden_width)
        draws = torch.randn(shape, generator=generator, device="cpu").to(
            inputs.device, inputs.dtype
        )
        inputs = inputs.index_select(0, rows)
        if factors is not None and self._neuron.closed_form:  # Its weights are fewer than the rows.
            draws = draws * functional.pad(factors.to(draws), (0, 1), value=1.0)
        elif factors is not None:
            inputs = dense(inputs) * factors.to(draws)
        features = self._neuron.hidden(draws, inputs).T
        roots = self._root_weights[rows].to(draws)
        features = roots * features
        responses = self._responses[rows]
        log_volume = 0.0
        if self._row_groups is not None:
            noise = GroupNoise(self._row_groups[rows], roots, self.group_ratio)
            features = noise.whitened(features)
            responses = noise.whitened(responses)
            roots = noise.whitened(roots)
            responses = _centred(responses, roots.to(responses))
            log_volume = noise.log_volume
        features = _centred(features, roots)
        to_unit_variance = (len(rows) / (features.square().sum() + 1e-30)).sqrt()
        return _Drawn(features * to_unit_variance, responses, log_volume)


def _centred(values: Tensor, constant: Tensor) -> Tensor:
    """Without what the intercept's feature, `[rows, 1]`, fits."""
    return values - constant * ((constant.T @ values) / constant.square().sum())


def surprise_slopes(
    features: Tensor, responses: Tensor, ridge: Tensor, rows_a_row: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The gradients by Φ and by the ridge of Σ_k n·log(y_kᵀ·A⁻¹·y_k) + log det A.

    That is twice the surprise, with A = 1 + Φ·Φᵀ/ridge. It inverts the smaller Gram matrix of Φ.
    In n, so many `rows_a_row` count as one.
    """
    rows, count = features.shape
    outputs = responses.shape[1]
    is_tall = rows > count
    gram = (features.T @ features if is_tall else features @ features.T).double()
    rounding = 4 * math.sqrt(count) * torch.finfo(features.dtype).eps
    gram.diagonal().add_(ridge + rounding * gram.diagonal())
    factor, is_indefinite = torch.linalg.cholesky_ex(gram)
    if is_indefinite and features.dtype != torch.float64:
        # On rows with no noise the ridge can fall below the rounding of a float32 Gram matrix.
        by_features, by_ridge = surprise_slopes(features.double(), responses, ridge, rows_a_row)
        return by_features.to(features), by_ridge
    inverse = torch.cholesky_inverse(factor)
    # With B = ridge·A, `solved` is B⁻¹·Φ, `duals` is B⁻¹·y, and `weights` are Φᵀ·B⁻¹·y.
    if is_tall:
        solved = features @ inverse.to(features)
        duals = (responses - solved @ (features.T @ responses.to(features))) / ridge
        weights = solved.T @ responses.to(features)
    else:
        solved = inverse.to(features) @ features
        duals = inverse @ responses
        weights = features.T @ duals.to(features)
    gains = rows / rows_a_row / (ridge * duals.square().sum(0) + weights.square().sum(0) + 1e-300)
    by_features = 2 * (outputs * solved - (gains * duals).to(features) @ weights.T)
    trace_of_inverse = inverse.trace() + (rows / rows_a_row - len(gram)) / ridge
    by_ridge = outputs * trace_of_inverse - gains @ duals.square().sum(0)
    return by_features, by_ridge
