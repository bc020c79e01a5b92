"""What `patch` and `unpatch` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One place in a model where an op can be swapped.

    Attributes:
        module: The path of the module or processor, such as `roi_heads.box_roi_pool`.
        what: The op or step that is swapped there.
        reason: Why the place was left as it is, or None if it was changed.
    """

    module: str
    what: str
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """What [`pyops.patch`][] or [`pyops.unpatch`][] did. Print it to see a line for each place.

    Attributes:
        entries: Every place that was found, changed or not.
        verb: `"swapped"` from `patch`, or `"restored"` from `unpatch`.
        cuda_problem: Why the swaps apply only on the CPU, if this machine has a GPU that pyops
            cannot use. Otherwise None.
        notes: Anything else to know, such as an option that had no effect, or a library release
            that is not tested.
    """

    entries: tuple[Entry, ...]
    verb: str = "swapped"
    cuda_problem: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def changed(self) -> tuple[Entry, ...]:
        """The places that were swapped or restored."""
        return tuple(entry for entry in self.entries if entry.reason is None)

    @property
    def skipped(self) -> tuple[Entry, ...]:
        """The places that were left as they are, each with its `reason`."""
        return tuple(entry for entry in self.entries if entry.reason is not None)

    def __repr__(self) -> str:
        if not self.entries:
            first = f"pyops: nothing was {self.verb}, as this model has no part that it applies to"
            return "\n".join([first, *self.notes])
        width = max(len(entry.module) for entry in self.entries)
        lines = [f"pyops: {self.verb} {len(self.changed)} of {len(self.entries)}"]
        for entry in self.entries:
            note = f" (not {self.verb}: {entry.reason})" if entry.reason else ""
            lines.append(f"  {entry.module:<{width}}  {entry.what}{note}")
        lines += self.notes
        if self.cuda_problem and self.changed:
            lines.append(f"On CUDA the library's own ops still run, because {self.cuda_problem}.")
        return "\n".join(lines)
