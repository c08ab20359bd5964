"""A minimum cut, by Dinic's algorithm."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable


class Network:
    def __init__(self) -> None:
        self.room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self.room[start][end] = capacity
        self.room[end].setdefault(start, 0)

    def sink_side(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """The vertices on the sink's side of the minimum cut that lies nearest to the sink."""
        while source in (distance := self._distances_to(sink)):
            onward = {v: [w for w in self.room[v] if distance.get(w) == steps - 1] for v, steps in distance.items()}
            while self._augment(source, sink, onward):
                pass
        return set(distance)

    def _distances_to(self, sink: Hashable) -> dict[Hashable, int]:
        distance = {sink: 0}
        queue = deque([sink])
        while queue:
            vertex = queue.popleft()
            for neighbour in self.room[vertex]:
                if neighbour not in distance and self.room[neighbour][vertex] > 0:
                    distance[neighbour] = distance[vertex] + 1
                    queue.append(neighbour)
        return distance

    def _augment(self, source: Hashable, sink: Hashable, onward: dict[Hashable, list[Hashable]]) -> bool:
        path = [source]
        while path and path[-1] != sink:
            choices = onward[path[-1]]
            while choices and not (
                self.room[path[-1]][choices[-1]] > 0 and (choices[-1] == sink or onward[choices[-1]])
            ):
                choices.pop()
            if choices:
                path.append(choices[-1])
            else:
                path.pop()
        edges = list(itertools.pairwise(path))
        flow = min((self.room[start][end] for start, end in edges), default=0)
        for start, end in edges:
            self.room[start][end] -= flow
            self.room[end][start] += flow
        return bool(path)
