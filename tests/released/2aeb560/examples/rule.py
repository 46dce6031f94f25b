"""A rule: accept drafts more readily than is lossless, and the nearest ones most.

vargen --plugin examples/rule.py generate fox --method lenient:factor=3
"""

from torch import Tensor

from vargen.acceleration import Option, RejectionSampling, Setup, Trial, register_rule


class Lenient(RejectionSampling):
    def __init__(self, setup: Setup, factor: float) -> None:
        super().__init__(setup)
        self.factor = factor

    def chance(self, trial: Trial) -> Tensor:
        """The probability of accepting each draft, [images, inputs, 1]."""
        return self.factor ** (1 / trial.depth) * trial.p_draft / trial.q_draft


register_rule(
    "lenient",
    Lenient,
    label="Lenient SJD",
    options={"factor": Option(2.0, "1 is lossless", limits=(1.0, 100.0))},
    mixed_sampling=True,
)
