"""Publish the batch and the sample that a job's DataLoader is fetching."""

from __future__ import annotations

import _thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from robusttrain.watch.command.injected.recorder import JobRecorder


class LoaderHooks:
    def __init__(self, names: Any, recorder: JobRecorder, torch: Any) -> None:
        self.names, self.recorder, self.torch = names, recorder, torch

    def hook_next(self, method: Callable[..., Any]) -> Any:
        names = self.names

        def next_batch(iterator: Any) -> Any:
            state = self.recorder.state
            state[names.MOVED_AT] = names.now()
            state[names.FETCHING] += 1
            # A prefetching thread is at another batch on each rank, by chance.
            is_main = _thread.get_ident() == self.recorder.main_thread
            try:
                return method(iterator)
            except StopIteration:
                if is_main:
                    state[names.PASS_LENGTH] = getattr(iterator, "_num_yielded", 0)
                raise
            finally:
                state[names.MOVED_AT] = names.now()
                state[names.FETCHING] -= 1
                if is_main:
                    state[names.BATCH] = getattr(iterator, "_num_yielded", 0)

        return next_batch

    def hook_fetch(self, method: Callable[..., Any], is_stream: bool) -> Any:
        names, recorder = self.names, self.recorder
        subset = self.torch.utils.data.Subset

        def publish(dataset: Any, index: Any) -> None:
            state = recorder.state
            state[names.MOVED_AT] = names.now()
            try:
                while type(dataset) is subset:
                    dataset, index = dataset.dataset, dataset.indices[index]
                state[names.SAMPLE] = names.STREAM_SAMPLE if is_stream else max(index, -1)
            except Exception:  # an index may be any key
                state[names.SAMPLE] = names.NO_SAMPLE

        class Indices(list):
            """Publishes each index as torch's loop takes it."""

            dataset: Any = None

            def __iter__(self) -> Iterator[Any]:
                for index in super().__iter__():
                    publish(self.dataset, index)
                    yield index
                recorder.state[names.SAMPLE] = names.NO_SAMPLE

        def fetch(fetcher: Any, indices: Any) -> Any:
            if not getattr(fetcher, "auto_collation", True):
                publish(fetcher.dataset, indices)
            elif type(indices) is list and not _takes_whole_batches(fetcher.dataset):
                indices = Indices(indices)
                indices.dataset = fetcher.dataset
            try:
                return method(fetcher, indices)
            finally:
                recorder.state[names.SAMPLE] = names.NO_SAMPLE
                recorder.state[names.MOVED_AT] = names.now()

        return fetch


def _takes_whole_batches(dataset: Any) -> bool:
    """Whether code other than torch's would be handed the list of indices."""
    method = getattr(type(dataset), "__getitems__", None)
    return bool(method) and not getattr(method, "__module__", "").startswith("torch.")
