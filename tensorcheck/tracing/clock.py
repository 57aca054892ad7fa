"""Counts a program's steps: by its optimizers, or else by its backward passes, or else by its calls of a model."""

from collections.abc import Hashable


class Clock:
    def __init__(self, first_step: int = 0) -> None:
        self.first_step = self.step = first_step
        self.has_optimizer = self.has_backward = self.has_updated = False
        self._models: set[Hashable] = set()  # Those that have run in this step.
        self._optimizers: set[Hashable] = set()  # Those that have stepped in it.
        self._expected: set[Hashable] = set()  # Those that stepped in the one before.
        self._has_new_gradients = False

    @property
    def is_inference(self) -> bool:
        return not (self.has_optimizer or self.has_backward)

    @property
    def steps(self) -> int:
        """How many there have been."""
        return self.step - self.first_step + bool(self._optimizers or (self.is_inference and self._models))

    def optimizer_made(self) -> None:
        if not self.has_optimizer:
            self.step = self.first_step  # What ran before was preparation.
        self.has_optimizer = True

    def inference_began(self, model: Hashable) -> None:
        if self.is_inference and model in self._models:
            self.step += 1
            self._models.clear()
        if self.is_inference:
            self._models.add(model)

    def backward_ended(self) -> None:
        self.has_backward = self._has_new_gradients = True
        if not self.has_optimizer:
            self.step += 1

    def update_began(self, optimizer: Hashable) -> None:
        self.optimizer_made()
        self.has_updated = True
        is_newcomer = self._expected and not self._optimizers and optimizer not in self._expected
        if optimizer in self._optimizers:  # Its partners have sat this step out.
            self._close()
        elif is_newcomer and (
            self.step == self.first_step + 1 or not self._has_new_gradients
        ):  # A partner, as in a GAN.
            self.step -= 1
            self._optimizers, self._expected = self._expected, set()

    def update_ended(self, optimizer: Hashable) -> None:
        self._optimizers.add(optimizer)
        if self._optimizers >= self._expected or optimizer not in self._expected:
            self._close()

    def _close(self) -> None:
        self.step += 1
        self._optimizers, self._expected, self._has_new_gradients = set(), self._optimizers, False
