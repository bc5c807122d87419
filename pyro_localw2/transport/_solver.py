"""Shortest-augmenting-path assignment, compiled."""

import numpy as np

from pyro_localw2._kernels import kernel


@kernel()
def solve(x: np.ndarray, y: np.ndarray, partner: np.ndarray, potential: np.ndarray) -> None:
    n, channels = x.shape[1:]
    cost, price, distance = np.empty((n, n)), np.empty(n), np.empty(n)
    owner, previous, done = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.bool_)
    for p in range(len(x)):
        for i in range(n):
            price[i], owner[i] = 0.0, -1
            for j in range(n):
                total = 0.0
                for d in range(channels):
                    total += (x[p, i, d] - y[p, j, d]) ** 2
                cost[i, j] = total
        for start in range(n):
            distance[:] = np.inf
            done[:] = False
            row, offset, best, least = start, 0.0, 0, 0.0
            while row >= 0:
                least = np.inf
                for j in range(n):
                    if not done[j]:
                        reach = cost[row, j] - price[j] + offset
                        if reach < distance[j]:
                            distance[j], previous[j] = reach, row
                        if distance[j] <= least:
                            least, best = distance[j], j
                done[best] = True
                row = owner[best]
                offset = least - cost[row, best] + price[best]
            for j in range(n):
                if done[j]:
                    price[j] += distance[j] - least
            while row != start:
                row = previous[best]
                owner[best] = row
                partner[p, row], best = best, partner[p, row]
        for i in range(n):
            potential[p, i] = cost[i, partner[p, i]] - price[partner[p, i]]
