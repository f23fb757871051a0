"""The account of the disk: what is taken now, and whether one more step leaves a way to the end.

This is the banker's algorithm over one order. A step may run ahead of its place only if every step before it would
still fit beside its files. So the first step of the order always fits once the others have ended.
"""

from collections.abc import Sequence

from dagman.disk.levels import Levels
from dagman.disk.model import PlanStep, Sizes, StepProgress, TemporaryFile
from dagman.disk.order import put_in_order
from dagman.disk.readers import FileReaders

_ALL_THE_ROOM = 1 << 70


class Budget:
    def __init__(
        self, order: Sequence[PlanStep], readers: FileReaders, limit: int, *, is_strict: bool
    ) -> None:
        """If it `is_strict`, a step of unknown size runs at its place and alone. If not, it counts as empty."""
        self.order, self.limit, self._is_strict = order, limit, is_strict
        self._levels = Levels(put_in_order(order, readers)[0], [*map(self._extra, order)])
        self._first_to_run = 0  # no step before this place is still to run
        self.steps_with_files: set[PlanStep] = set()  # admitted, and writing or reading files that count
        self._measuring: set[PlanStep] = set()  # those of unknown size
        makers = {file.maker for file in readers.files.values()}
        self.used = sum(file.size for maker in makers for file in maker.claims if file.takes_room)
        for step in order:
            if step.progress is StepProgress.ADMITTED:
                self.used += step.lasting
                self._note_admitted(step)

    @property
    def next_in_order(self) -> PlanStep | None:
        order = self.order
        while (
            self._first_to_run < len(order) and order[self._first_to_run].progress is not StepProgress.TO_RUN
        ):
            self._first_to_run += 1
        return order[self._first_to_run] if self._first_to_run < len(order) else None

    @property
    def finished_bytes(self) -> int:
        """Of the temporary files whose makers do not run."""
        return self.used - sum(step.claimed_bytes for step in self.steps_with_files)

    @property
    def measured(self) -> PlanStep | None:
        """The step that runs alone, since its size is not known."""
        return next(iter(self._measuring), None)

    def needs_room(self, step: PlanStep) -> bool:
        return bool(step.lasting or step.new_bytes or self._runs_alone(step))

    def fits_now(self, step: PlanStep) -> bool:
        return self.used + step.new_bytes + step.lasting <= self.limit

    def allows(self, step: PlanStep) -> bool:
        if self._measuring or not self.fits_now(step):
            return False
        if self._runs_alone(step):
            return not self.steps_with_files and step is self.next_in_order
        highest = self._levels.highest_before(step.place) if (new := step.new_bytes) else None
        return highest is None or highest + new <= self.limit

    def admit(self, step: PlanStep) -> None:
        step.progress = StepProgress.ADMITTED
        self.used += step.lasting
        self._note_admitted(step)
        for file in step.claims:
            self._set(file, file.size, takes_room=True)

    def take_back(self, step: PlanStep, sizes_there: Sequence[int | None]) -> None:
        """Its attempt has ended badly, and has left this much of each of its files."""
        self._end(step, StepProgress.TO_RUN)
        self._first_to_run = min(self._first_to_run, step.place)
        for file, there in zip(step.files, sizes_there, strict=True):
            self._set(file, max(file.size, there or 0), takes_room=bool(there))
        if step.undivided:
            self._set(step.undivided, step.undivided.size, takes_room=False)

    def finish(self, step: PlanStep, sizes_there: Sequence[int | None]) -> list[TemporaryFile]:
        """Returns the files that no step needs any more."""
        if step.undivided:
            self._set(step.undivided, 0, takes_room=False)
        for file, there in zip(step.files, sizes_there, strict=True):
            self._set(file, there or 0, takes_room=there is not None)
        if step.progress is not StepProgress.LEFT_OUT:
            self._levels.strike_out(step.place)
        self._end(step, StepProgress.DONE)
        files = [*step.files]
        for group in step.groups:
            group.unfinished -= 1
            files += () if group.unfinished else group.files
        return [file for file in dict.fromkeys(files) if file.takes_room and file.is_spent]

    def release(self, file: TemporaryFile) -> None:
        """It is deleted, or is to stay for good."""
        self._set(file, 0, takes_room=False)

    def resize(self, step: PlanStep, sizes: Sizes) -> None:
        """Of a step that is still to run."""
        for file, size in zip(step.claims, divided(step, sizes), strict=True):
            self._set(file, max(size, file.size) if file.takes_room else size, takes_room=file.takes_room)
        step.lasting, step.is_size_unknown = lasting_of(step, sizes), False
        self._levels.set_extra(step.place, self._extra(step))

    def enlarge(self, step: PlanStep, more: int) -> None:
        """Of an admitted step that has written more than it has claimed."""
        if step.files:
            self._set(step.claims[-1], step.claims[-1].size + more, takes_room=True)
        else:
            self.used += more
            step.lasting += more
            self._levels.set_extra(step.place, self._extra(step))

    def _runs_alone(self, step: PlanStep) -> bool:
        return self._is_strict and step.is_size_unknown and not step.is_subdag

    def _extra(self, step: PlanStep) -> int:
        return _ALL_THE_ROOM if self._is_strict and step.is_size_unknown else step.lasting

    def _note_admitted(self, step: PlanStep) -> None:
        if not step.is_subdag and (step.lasting or step.files or step.groups or step.is_size_unknown):
            self.steps_with_files.add(step)
        if self._runs_alone(step):
            self._measuring.add(step)

    def _end(self, step: PlanStep, progress: StepProgress) -> None:
        if step.progress is StepProgress.ADMITTED:
            self.used -= step.lasting
            self.steps_with_files.discard(step)
            self._measuring.discard(step)
        step.progress = progress

    def _set(self, file: TemporaryFile, size: int, *, takes_room: bool) -> None:
        maker = file.maker
        if file.takes_room or maker.progress in (StepProgress.TO_RUN, StepProgress.ADMITTED):
            self._levels.add(0 if file.takes_room else maker.place, file.last_place, -file.size)
        self.used += size * takes_room - file.size * file.takes_room
        file.size, file.takes_room = size, takes_room
        self._levels.add(0 if takes_room else maker.place, file.last_place, size)


def divided(step: PlanStep, sizes: Sizes) -> list[int]:
    """For each of its claims. A like node may have had more files, or fewer."""
    if len(sizes.temporary) == len(step.files) and not sizes.undivided:
        return [*sizes.temporary, *[0] * bool(step.undivided)]
    together = sum(sizes.temporary) + sizes.undivided
    return [*[0] * (len(step.claims) - 1), together] if step.files else []


def lasting_of(step: PlanStep, sizes: Sizes) -> int:
    return sizes.lasting if step.files else sizes.total
