"""What every metric does the same way: its state, `forward`, casts and checkpoints."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

_OPTIONS_STATE = "options_"


class BaseMetric(Metric):
    """A `Metric` whose state survives collections, casts and refused batches.

    A subclass starts each tensor state at zero, and replaces it in `update` with a new tensor.
    It must not add in place, because the members of a compute group hold the same tensor.

    Args:
        options: the plain Python values, besides the batch, that `update` depends on.
    """

    full_state_update = False
    is_differentiable = False

    _computed: Any
    _forward_cache: Any

    def __init__(self, options: object, **kwargs: Any) -> None:
        # A rank that has had no new batch would return its cached result while the others wait.
        kwargs.setdefault("compute_with_cache", False)
        super().__init__(**kwargs)
        # MetricCollection groups the metrics whose states are equal after the first batch, and
        # from then on updates only one of them. A state named after the options keeps apart
        # those that agree on that batch by chance.
        digest = hashlib.sha256(repr((type(self), options)).encode()).hexdigest()[:16]
        self.add_state(_OPTIONS_STATE + digest, torch.tensor(0), dist_reduce_fx="sum")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a batch, and returns the result for that batch alone."""
        if self._is_synced:
            return super().forward(*args, **kwargs)  # Raises torchmetrics' usual error.
        # Torchmetrics' own `forward` loses the totals if the batch is refused.
        totals, update_count = self.metric_state, self._update_count
        try:
            for name, default in self._defaults.items():
                setattr(self, name, default.clone() if isinstance(default, Tensor) else [])
            self.update(*args, **kwargs)
            self._forward_cache = self._compute_batch()
        except BaseException:
            for name, total in totals.items():
                setattr(self, name, total)
            self._update_count = update_count
            raise
        self._reduce_states(totals)
        return self._forward_cache

    def _compute_batch(self) -> Any:
        """The result of `forward`, while the state holds one batch."""
        self._to_sync = self.dist_sync_on_step
        try:
            return self.compute()
        finally:
            self._to_sync, self._computed = self.sync_on_compute, None

    @contextlib.contextmanager
    def sync_context(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """As torchmetrics', but an error inside gives this rank its own state back."""
        with super().sync_context(*args, **kwargs):
            try:
                yield
            except BaseException:
                self.unsync(should_unsync=self._is_synced)
                raise

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follows the holding model to another device, but never to another type."""
        device = fn(torch.empty(0, device=self.device)).device

        def move(state: Tensor) -> Tensor:
            return torch.zeros_like(state, device=device) if state.is_meta else state.to(device)

        return super()._apply(move)

    def persistent(self, mode: bool = False) -> None:
        super().persistent(mode)
        for name in self._persistent:
            if name.startswith(_OPTIONS_STATE):
                self._persistent[name] = False

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads copies on this metric's device. Torchmetrics would keep the saved tensors."""
        for name, default in self._defaults.items():
            if (saved := state_dict.pop(prefix + name, None)) is None:
                continue
            if not isinstance(default, Tensor):
                # Saved inside `sync_context`, a list state is one concatenated tensor.
                parts = [saved] if isinstance(saved, Tensor) else saved
                setattr(self, name, [part.to(self.device, copy=True) for part in parts])
            elif saved.shape == default.shape:
                setattr(self, name, saved.to(self.device, default.dtype, copy=True))
            else:
                error_msgs.append(
                    f"size mismatch for {prefix}{name}: the checkpoint has {list(saved.shape)}, "
                    f"and this {type(self).__name__} has {list(default.shape)}"
                )
            self._computed = None
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
