"""What `patch` and `unpatch` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One place in a model where an op can be swapped."""

    module: str
    what: str
    #: Why it was left as it is, or None if it was changed.
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    entries: tuple[Entry, ...]
    verb: str = "swapped"
    #: Why the swaps apply only on the CPU, if this machine has a GPU that pyops cannot use.
    cuda_problem: str | None = None
    #: What else the caller should know: an option without effect, or a release that is not tested.
    notes: tuple[str, ...] = ()

    @property
    def changed(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if entry.reason is None)

    @property
    def skipped(self) -> tuple[Entry, ...]:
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
