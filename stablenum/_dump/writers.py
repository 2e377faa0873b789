"""Which processes write a dump, and how they stay in step.

If the inputs are spread over several processes, all of them call each function of `write.py`. Otherwise a
process writes its own dump and waits for no other, since the others may never run this step.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from stablenum._dump import tree_json
from stablenum._dump.folders import Folder
from stablenum._step import flatten
from stablenum._step.flatten import Inputs

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Writers:
    """The processes that write one dump: this one alone, or all of the job."""

    are_all: bool

    @classmethod
    def of_inputs(cls, inputs: Inputs | None) -> Writers:
        leaves = [] if inputs is None else jax.tree.leaves(tree_json.call_tree(flatten.gather(*inputs)[0]))
        spread = {x.sharding for x in leaves if isinstance(x, jax.Array) and not x.is_fully_addressable}
        processes = {
            device.process_index for device in jax.devices() if any(device in s.device_set for s in spread)
        }
        if 0 < len(processes) < jax.process_count():
            raise NotImplementedError(
                "the step runs on several processes but not on all, and saving needs all"
            )
        return cls(are_all=bool(spread) or jax.process_count() == 1)

    @classmethod
    def of_dump(cls, folder: Folder) -> Writers:
        return cls(are_all=not re.match(r"step_\d+_process", folder.name))

    @property
    def suffix(self) -> str:
        return "" if self.are_all else f"_process{jax.process_index()}"

    @property
    def is_leader(self) -> bool:
        return not self.are_all or jax.process_index() == 0

    @property
    def _are_several(self) -> bool:
        return self.are_all and jax.process_count() > 1

    def from_leader(self, *numbers: int) -> list[int]:
        if not self._are_several:
            return list(numbers)
        return multihost_utils.broadcast_one_to_all(np.array(numbers, np.uint32)).tolist()

    def everywhere(self, action: Callable[[], T]) -> T:
        """Runs `action`, and fails on every process if it fails on one, so that none waits for the others."""
        failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        if self._are_several and multihost_utils.process_allgather(np.int32(failure is not None)).any():
            failure = failure or OSError("another process could not write the dump")
        if failure:
            raise failure
        return result

    def on_leader(self, action: Callable[[], T]) -> T | None:
        return self.everywhere(lambda: action() if self.is_leader else None)
