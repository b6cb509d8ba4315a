"""A best-first queue that all of a budget's cores take work from."""

import heapq
from collections.abc import Callable
from threading import Condition
from typing import Any, Protocol

from verifier.budget import Budget


class QueueItem(Protocol):
    share: float  # of the whole search, if every split were even

    def __lt__(self, other: Any, /) -> bool: ...


class WorkQueue[Item: QueueItem]:
    def __init__(self, root: Item) -> None:
        self._items = [root]
        self._changed = Condition()
        self._busy_count = 0
        self._has_failed = False

    def __len__(self) -> int:
        return len(self._items)

    @property
    def open_share(self) -> float:
        return sum(item.share for item in self._items)

    def process_items(
        self,
        expand: Callable[[Item, int, Budget], list[Item]],
        budget: Budget,
        should_continue: Callable[[], bool],
    ) -> None:
        """Replace the least item by `expand(item, thread, thread's budget)`, until none is left.

        An item whose expansion raises goes back into the queue.
        """

        def run_thread(thread: int) -> None:
            thread_budget = budget.with_one_core(budget.cores())
            while should_continue() and not self._has_failed:
                budget.check()
                if (item := self._take_item()) is None:
                    return
                children = [item]
                try:
                    children = expand(item, thread, thread_budget)
                except BaseException:
                    self._has_failed = True
                    raise
                finally:
                    self._finish_item(children)

        self._has_failed = False
        budget.map(run_thread, range(budget.cores()))

    def _take_item(self) -> Item | None:
        """Wait while another thread may still add one."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or not self._busy_count)
            if not self._items:
                return None
            self._busy_count += 1
            return heapq.heappop(self._items)

    def _finish_item(self, children: list[Item]) -> None:
        with self._changed:
            self._busy_count -= 1
            for child in children:
                heapq.heappush(self._items, child)
            self._changed.notify_all()
