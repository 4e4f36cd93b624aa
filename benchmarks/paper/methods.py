"""The figures' methods. Each `start`s a model at the prior, with an optimizer for it."""

import math
from dataclasses import dataclass

import torch

from benchmarks.paper.tasks import Task
from torch_psdca import PSDCA, MeanFieldNet, baselines
from torch_psdca.samplers import ULA

BATCH = 100  # SGD's rows, or half of all if that is fewer.


class Method:
    most_work = math.inf

    def start(self, task: Task, seed: int) -> tuple[MeanFieldNet, object]:
        model = MeanFieldNet(task.x.shape[1], num_particles=task.particles, scale=self.scale(task))
        # An optimizer draws its own at the first step. These show where it starts.
        deviation, generator = math.sqrt(task.lambda2 / (2 * task.lambda1)), torch.Generator()
        model.particles.detach().normal_(0, deviation, generator=generator.manual_seed(seed))
        settings = task.objective | {"seed": seed, "warm_start": False}
        return model, self.optimizer(model, (task.x, task.y), **settings)

    def scale(self, task: Task) -> float:
        return 1.0


@dataclass(frozen=True)
class Algorithm2(Method):
    step_size: float
    steps: int
    name = label = "P-SDCA, Algorithm 2"

    def optimizer(self, model, data, **settings):
        sampler = ULA(self.step_size, self.steps)
        return PSDCA(model, data, **settings, sampler=sampler, dual_update="coordinate")


@dataclass(frozen=True)
class TunedPath(Method):
    most_work: float = 1000  # It has long been level by then.
    name = label = "P-SDCA, tuned path"

    def optimizer(self, model, data, **settings):
        return PSDCA(model, data, **settings)


@dataclass(frozen=True)
class PDA(Method):
    """Its minibatch is n rows with replacement, as many as Algorithm 2 visits in an epoch."""

    step_size: float
    steps: int
    name = label = "PDA"

    def optimizer(self, model, data, **settings):
        ula = {"lr": self.step_size, "steps": self.steps}
        return baselines.PDA(model, data, **settings, **ula, batch_size=len(data[0]))


@dataclass(frozen=True)
class Stepped(Method):
    step_size: float
    tuned: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}, {'tuned ' * self.tuned}η = {self.step_size:.2g}"


class MFLD(Stepped):
    name = "MFLD"

    def optimizer(self, model, data, **settings):
        return baselines.MFLD(model, data, **settings, lr=self.step_size)


class MeanFieldSGD(Stepped):
    name = "Mean-field SGD"

    def optimizer(self, model, data, **settings):
        batch = min(BATCH, len(data[0]) // 2)
        return baselines.SGD(model, data, **settings, lr=self.step_size, batch_size=batch)


class NtkSGD(MeanFieldSGD):
    name = "NTK SGD"

    def scale(self, task: Task) -> float:
        return math.sqrt(task.particles)
