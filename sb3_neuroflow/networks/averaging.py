"""Keeping the averaged actor true when someone other than the learner changes the actor."""

from torch import nn

from sb3_neuroflow.networks.actor import Actor, AveragedActor, learned_tensors
from sb3_neuroflow.watch import Snapshot, same_objects


def _extractor_modules(actor: Actor) -> list[nn.Module]:
    return [] if actor.features_extractor is None else list(actor.features_extractor.modules())


class EditDetector:
    """Remembers the actor as the learner left it. If it differs, a user has set it, and the average starts again."""

    def __init__(self, actor: Actor, average: AveragedActor) -> None:
        self._actor, self._average, self._modules = actor, average, _extractor_modules(actor)
        self._seen = Snapshot(learned_tensors(actor))

    def follow(self, actor: Actor, average: AveragedActor) -> None:
        """Go on after tensors or modules have been replaced or moved."""
        modules, ours, theirs = _extractor_modules(actor), learned_tensors(average), learned_tensors(actor)
        if not same_objects(modules, self._modules) or [x.shape for x in ours] != [x.shape for x in theirs]:
            average.restart(actor)
        for copy, original in zip(learned_tensors(average), theirs, strict=True):
            if copy.device != original.device:
                copy.data = copy.data.to(original.device)
        self._actor, self._average, self._modules = actor, average, modules
        self._seen.follow(theirs)

    def pass_edits_on(self) -> bool:
        """Returns whether there were any."""
        edited = self._seen.differs()
        if edited:
            self._average.overwrite(self._actor)
            self._seen.take()
        return edited

    def accept(self) -> None:
        """The actor's present weights are no edit: they have been averaged, or came with an average."""
        self._seen.take()
