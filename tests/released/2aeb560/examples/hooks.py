"""Uses what docs/plugins.md shows and the three examples leave out. Each draws `ar`'s tokens."""

import torch
import torch.nn.functional as F

from vargen.acceleration import (
    Acceptance,
    Decoder,
    Feed,
    MethodType,
    Proposal,
    Proposer,
    RejectionSampling,
    Verdict,
    register_method,
    register_proposer,
    register_rule,
)

CODES = 2048  # of mini


class SeedsOwn(Acceptance):
    def verify(self, scores, proposal, own, positions, noise):
        assert proposal.q.shape == (*own.shape, CODES)
        return Verdict(own, own, own)


class Inspecting(RejectionSampling):
    def __init__(self, setup):
        super().__init__(setup)
        assert setup.sampling.temperature == 0

    def chance(self, trial):
        images, inputs, _ = trial.draft.shape
        assert trial.p.shape == trial.q.shape == trial.guided.shape == (images, inputs, CODES)
        assert trial.position.shape == trial.depth.shape == (images, inputs, 1)
        assert trial.greedy.shape == (images, 1, 1)
        return trial.p_draft / trial.q_draft


class Zeros(Proposer):
    reads_hidden = True

    def restart(self, row, job, first):
        assert job.start == 0

    def propose(self, ahead, shared):
        drafts = torch.zeros_like(ahead)
        offered = drafts == 0
        q = F.one_hot(drafts, CODES).float()
        return Proposal(drafts[..., None], offered[..., None], q, offered)

    def update(self, step):
        assert step.hidden.is_floating_point()


class Masked(Decoder):
    state = ("last",)

    def __init__(self, setup):
        super().__init__(setup)
        self.last = self.zeros(1)
        self.slots = torch.arange(self.layout.length + 1, device=self.device)

    def restart(self, row, job, first):
        self.last[row] = 0

    def step(self):
        last, running = self.last, self.running[:, None]
        feed = Feed(self.tokens.gather(1, last), last, running, visible=self.slots <= last[:, None])
        assert feed.active is running and self.noise is not None
        self.commit(last + 1, self.pick(self.run(feed), last + 1), running)
        self.last += running
        self.running &= self.last[:, 0] < self.layout.length - 1


register_rule("seeds-own", SeedsOwn)
register_rule("inspecting", Inspecting)
register_proposer("zeros", Zeros)
register_method(MethodType("masked", "Masked", "seed-identical", Masked))
