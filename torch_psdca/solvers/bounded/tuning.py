"""The mechanisms of the tuned solver that the ablation and the tests switch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BoundedTuning:
    """Its defaults are what users get. `docs/background/results.md` shows what each earns.

    Attributes:
        transport: Whether particles may travel, and not only be re-weighted.
        plenty: The particles to an effective dimension from which they are re-weighted.
        travellers: The share of the particles that travels. Fewer lose a mode more often.
        free_features: Particles × rows that cost less than the calls that compute them.
        unseen_share: Of the particles' noise, the most error that travel may leave in the masses.
        snapshots: Those in a pool. More move fewer particles, with more bias.
        level_epochs: Those of a level energy that end the travel. Fewer leave masses further off.
        most_rank: Of transport's preconditioner. More allows longer steps, each at more cost.
        slowing: The factor on transport's steps when they heat the particles.
        drift: The most that a run on its plateau drifts, over the variance of its predictions.
        mass_shift: Whether travel copies particles between modes.
        rotation: Whether each principal direction of the inputs has its own step.
        leapfrog_steps: In a Metropolis move. More travel further, at one gradient each.
        searches: Whether to search for lost modes.
        restart: Whether a re-weighted run that fewer particles have led astray starts over.
        calibration: Whether a fit ends on weights that cancel the particles' noise.
        second_run_epochs: The most for the certificate's second run. More bound harder problems.
    """

    transport: bool = True
    plenty: float = 5.0
    travellers: float = 1 / 8
    free_features: int = 60_000
    unseen_share: float = 0.25
    snapshots: int = 4
    level_epochs: int = 3
    most_rank: int = 640
    slowing: float = 0.7
    drift: float = 1.0
    mass_shift: bool = True
    rotation: bool = True
    leapfrog_steps: int = 3
    searches: bool = True
    restart: bool = True
    calibration: bool = True
    second_run_epochs: int = 200
