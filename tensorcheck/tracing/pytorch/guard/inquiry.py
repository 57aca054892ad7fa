"""Finds out why a step has gone bad, and tells the tracer."""

import gc
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from tensorcheck.tracing.events import Birth, Cause, Found, Phase, Priority, Replayed, Sighting, Site, Trail, Where
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.pytorch import private, values
from tensorcheck.tracing.pytorch.guard.peaks import bad_among, has_nonfinite
from tensorcheck.tracing.pytorch.guard.ranks import has_other_ranks
from tensorcheck.tracing.pytorch.guard.replay import Replay, leaving_no_trace
from tensorcheck.tracing.pytorch.guard.tape import Entry
from tensorcheck.tracing.pytorch.state import ProgramState
from tensorcheck.tracing.pytorch.values import TorchValues

Named = tuple[str, Any]
_PHASES: dict[Where, Phase] = {Where.PARAMETER: "optimizer", Where.OPTIMIZER: "optimizer", Where.GRADIENT: "backward"}


class Pass(NamedTuple):
    """A backward pass, with the losses that it began at."""

    entry: Entry
    losses: Sequence[Any]


class Update(NamedTuple):
    site: Site
    step: int


class Inquiry:
    def __init__(
        self, state: ProgramState, tracing: Callable[[], AbstractContextManager[None]], generators: Sequence[Any]
    ) -> None:
        """`tracing` switches the full tracer on. `generators` are the models' own."""
        self._generators = generators
        self.state, self.tracer, self._tracing = state, state.tracer, tracing
        self.optimizers = ByIdentity[None]()
        # These are kept alive, since a program may drop them before they are checked at its end.
        self._stepping: dict[int, Any] = {}
        self.trained_by_hand: Sequence[Any] = ()
        self.last_update: Update | None = None
        self.has_lost_its_weights = False  # Then a program that goes on is bad in every step, and is not replayed.
        self._inputs: dict[str, Any] = {}  # Of the latest replay.
        # What holds a mask or a placeholder, or has been reported.
        self._known_parameters, self._known_buffers = ByIdentity[None](), set[tuple[int, str]]()

    def parameters(self, optimizer: Any = None) -> list[Any]:
        """Those that an optimizer updates, or all."""
        optimizers = [optimizer] if optimizer else list(self.optimizers)
        found = [each for one in optimizers for group in one.param_groups for each in group["params"]]
        if optimizer:
            return found
        return [*found, *self.trained_by_hand, *(each for model in self._models for each in model.parameters())]

    def gradients(self) -> list[Any]:
        parameters = (each for optimizer in self.optimizers for each in self.parameters(optimizer))
        return [each.grad for each in parameters if each.grad is not None]

    def keep(self, optimizer: Any) -> None:
        self.optimizers[optimizer], self._stepping[id(optimizer)] = None, optimizer

    def release_optimizers(self) -> None:
        """When the program makes a new one, and may be done with those before."""
        if self._stepping:
            self.bad_weights()
            self._stepping = {}

    def weights_of_other_modules(self, older: Container[Any]) -> list[Named]:
        """Of those that were never called, such as a moving average of the model."""
        modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        made = [each for each in modules if "_parameters" in vars(each) and each not in older]
        named = (pair for each in made for pair in each.named_parameters(type(each).__name__, recurse=False))
        return [(name, each) for name, each in named if not torch.nn.parameter.is_lazy(each)]

    def unchecked(self, parameters: Sequence[Any]) -> Sequence[Any]:
        return (
            [each for each in parameters if each not in self._known_parameters]
            if self._known_parameters
            else parameters
        )

    def buffers(self) -> list[Named]:
        named = ((model, *each) for model in self._models for each in model.named_buffers())
        return [(name, buffer) for model, name, buffer in named if (id(model), name) not in self._known_buffers]

    @property
    def _models(self) -> list[Any]:
        return list(self.state.modules.models)

    def accept_state_of(self, model: Any) -> None:
        """The full tracer has judged the NaN and Inf that it holds now."""
        self._known_buffers.update((id(model), name) for name, _ in bad_among(model.named_buffers()))
        for _, parameter in bad_among(model.named_parameters()):
            self._known_parameters[parameter] = None

    # The verdicts

    def bad_weights(self, others: Sequence[Named] = ()) -> bool:
        """Reports parameters or optimizer state that have gone bad since the last check. Returns whether any have."""
        named = [*(("", each) for each in self.parameters()), *others]
        parameters = bad_among((name, each) for name, each in named if each not in self._known_parameters)
        state = [
            (f"{key} of {self.state.name_of(parameter) or 'a parameter'}", tensor)
            for parameter, key, tensor in self.optimizer_state()
            if has_nonfinite([tensor])
        ]
        if not (parameters or state):
            return False
        for _, tensor in (*parameters, *state):
            self._known_parameters[tensor] = None
        self.has_lost_its_weights = True
        if not self._harms():  # Otherwise they follow from a harm that is known.
            update = self.last_update or Update(self.state.blame.sites.here(), self.tracer.step)
            name, tensor = (parameters or state)[0]
            bad = name or self.state.name_of(tensor), tensor
            self._inputs = {}
            with self.tracer.replaying():
                self.tracer.fail(self._unexplained(bad, Where.PARAMETER if parameters else Where.OPTIMIZER, update))
                self.conclude(Replayed("impossible", "the weights from before the update are gone"))
        return True

    def optimizer_state(self) -> Iterator[tuple[Any, str, Any]]:
        """Each tensor that has not been reported, after its parameter and its key."""
        for optimizer in self.optimizers:
            for parameter, state in list(optimizer.state.items()):
                for key, tensor in values.named_tensors(state):
                    if tensor not in self._known_parameters:
                        yield parameter, key, tensor

    def bad_step(self, passes: Sequence[Pass], parameters: Sequence[Any]) -> None:
        """A loss, a buffer or a gradient of one of `parameters` is bad, here or on another rank."""
        losses = bad_among(("", loss) for each in passes for loss in each.losses)
        gradients = bad_among((self.state.name_of(each), each.grad) for each in _with_bad_gradients(parameters)[-1:])
        buffers = bad_among(self.buffers(), may_be_masked=True)
        # An Inf that the step does not make again has been written on purpose, as into a best loss.
        with_nan = [(name, each) for name, each in buffers if each.isnan().any()]
        with self.tracer.replaying():
            with self._replay([buffer for _, buffer in buffers]) as replay:
                gradient = self._run_passes(replay, passes)
            if gradient and not self.tracer.has_replayed_harm:
                self.tracer.fail(gradient)
            if self.tracer.has_replayed_harm:
                self.conclude()
            elif bad := losses or with_nan or gradients:
                where = Where.LOSS if losses else Where.BUFFER if with_nan else Where.GRADIENT
                self._did_not_come_again(bad[0], where, replay, passes[-1].entry if passes else None)
        self._known_buffers.update((id(model), name) for model in self._models for name, _ in buffers)

    def bad_output(self, entry: Entry, outputs: Sequence[Named], *, is_evaluation: bool) -> None:
        with self.tracer.replaying():
            with self._replay() as replay:
                came_again = has_nonfinite(replay.run(entry), may_be_masked=True)
            if came_again:
                self.conclude()
            elif is_evaluation and (bad := bad_among(outputs, may_be_masked=True)):
                self._did_not_come_again(bad[0], Where.OUTPUT, replay, entry)

    def cause_of_bad_gradients(self, passes: Sequence[Pass], *, is_scaled: bool) -> Sighting | None:
        """For steps that the program or a loss scaler has kept out of the weights."""
        self.state.blame.is_scaled = is_scaled
        with self.tracer.replaying(), self._replay() as replay:
            return self._run_passes(replay, passes)

    def unexplained_gradients(self, last: Pass) -> Sighting:
        """For bad gradients that are gone, and that a replay has not made again."""
        self._capture(Replayed("clean"))
        return self._unexplained(
            ("", torch.tensor(math.nan)), Where.GRADIENT, Update(last.entry.site, self.tracer.step)
        )

    def in_result_of(self, entry: Entry) -> list[Found]:
        with self.tracer.replaying(), self._replay() as replay:
            found = self.state.sightings((("", each) for each in replay.run(entry)), Where.LOSS)
        return [Found(each.kind, each.trail) for each in found if each.trail.priority > Priority.HARMLESS]

    def behind_exception(self, entries: Iterable[Entry]) -> list[Found]:
        """A harm that is known, or the NaN or Inf that one of the entries makes or meets last."""
        blame, entries = self.state.blame, iter(entries)
        blame.latest = None
        while not (self._harms() or blame.latest) and (entry := next(entries, None)):
            with self.tracer.replaying(), self._replay() as replay:
                replay.run(entry)
        if blame.latest and not self.tracer.replayed:
            self._capture(Replayed("reproduced"))
        return [Found(each.kind, each.trail) for each in self._harms()] or list(filter(None, [blame.latest]))

    def conclude(self, replayed: Replayed | None = None) -> None:
        """After a replay. If the program has failed for the first time, this is the step to report on."""
        if self.tracer.has_failed and not self.tracer.replayed:
            self._capture(replayed or Replayed("reproduced"))

    # Their parts

    def _harms(self) -> list[Sighting]:
        return [each.sighting for each in self.tracer.origins.values() if each.severity == "error"]

    @contextmanager
    def _replay(self, spoiled: Sequence[Any] = ()) -> Iterator[Replay]:
        replay, self.state.blame.latest = Replay(self.state.blame), None
        with leaving_no_trace(self._models, self.parameters(), spoiled, self._generators), self._tracing():
            yield replay
        self._inputs = replay.inputs

    def _run_passes(self, replay: Replay, passes: Sequence[Pass]) -> Sighting | None:
        """Returns the first bad gradient, and keeps the inputs of the first bad pass, or else those of all.

        All passes run, since other ranks may need this one for their collectives.
        """
        gradient, inputs, is_found = None, dict[str, Any](), False
        for each in passes:
            replay.run(each.entry)
            if not is_found:
                gradient = self.state.bad_gradient() or self._bad_shard_of_gradient()
                is_found = bool(gradient) or self.tracer.has_replayed_harm
                inputs = replay.inputs if is_found else inputs | replay.inputs
        self.state.note_gradients([])
        replay.inputs = inputs
        return gradient

    def _bad_shard_of_gradient(self) -> Sighting | None:
        """FSDP moves the gradients from the leaves of the graph to the shards that the optimizer holds."""
        named = [(self.state.name_of(each), each.grad) for each in _with_bad_gradients(self.parameters())[-1:]]
        sightings = self.state.sightings(named, Where.GRADIENT)
        return next((each for each in sightings if each.trail.priority is Priority.COMPUTED), None)

    def _did_not_come_again(self, bad: Named, where: Where, replay: Replay, entry: Entry | None) -> None:
        obstacle = replay.obstacle if entry else "no backward pass was recorded"
        update = Update(entry.site if entry else self.state.blame.sites.here(), self.tracer.step)
        sighting = self._unexplained(bad, where, update)
        if where is Where.GRADIENT and has_other_ranks():
            birth = sighting.trail.birth._replace(op="the reduction of gradients", cause=Cause.RECEIVED)
            sighting = sighting._replace(trail=Trail(birth))
        self.tracer.fail(sighting)
        self.conclude(Replayed("impossible", obstacle) if obstacle else Replayed("clean"))

    def _capture(self, replayed: Replayed) -> None:
        self.tracer.replayed = replayed
        with private.unobserved():
            self.tracer.program.step_failed(_local(self._inputs), _local(self._sound_weights()))

    def _sound_weights(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for number, model in enumerate(self._models):
            prefix = f"{type(model).__name__}#{number}." if len(self._models) > 1 else ""
            named |= {prefix + name: each for name, each in (*model.named_parameters(), *model.named_buffers())}
        for name, _ in bad_among(named.items(), may_be_masked=True):
            del named[name]
        return named

    def _unexplained(self, bad: Named, where: Where, at: Update) -> Sighting:
        """A sighting whose origin is not known. It stands at the call that came before it."""
        name, tensor = bad
        with private.unobserved():
            part = next(part for part in TorchValues(tensor).parts() if part.kinds())
            kind = part.kinds()[0]
            mask = part.where(kind)
            index, count = part.first(mask), part.count(mask)
        phase = _PHASES.get(where, "forward")
        op = "step" if phase == "optimizer" else "unknown"
        size = math.prod(part.shape)
        birth = Birth(phase, op, op, [], kind, Cause.UNKNOWN, at.site, at.step, index, count, size, part.dtype)
        return Sighting(Trail(birth), kind, where, name, at.site, at.step)


def _with_bad_gradients(parameters: Sequence[Any]) -> list[Any]:
    return [each for each in parameters if each.grad is not None and has_nonfinite([each.grad])]


def _local(named: dict[str, Any]) -> dict[str, Any]:
    """Of a tensor that is sharded, this rank's part."""
    return {name: (each.to_local() if hasattr(each, "to_local") else each).detach() for name, each in named.items()}
