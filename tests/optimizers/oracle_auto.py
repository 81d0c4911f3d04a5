"""AutoShampoo's rule in float64 NumPy, written from docs/auto-shampoo.md for clarity alone."""

import math

import numpy as np


def cut(length, diagonal):
    """The slices of a side's blocks, or None if it keeps only its diagonal."""
    if diagonal and length > 64:
        return None
    even = [size for size in range(64, 47, -1) if length % size == 0]
    size = even[0] if even and length > 64 else math.ceil(length / math.ceil(length / 64))
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def turn(q, s):
    m = q.T @ s @ q
    e = np.maximum(np.diag(m), 1e-6)
    gap = e[None, :] - e[:, None]
    omega = (m + m.T) / 2 * gap / (gap**2 + 0.1 * np.outer(e, e))
    p = np.maximum(1, np.linalg.norm(omega, axis=1) / 0.7)
    omega = omega / np.sqrt(np.outer(p, p))
    omega = omega / max(1, math.sqrt(np.abs(omega @ omega).sum(1).max()) / 1.1)
    q = q @ (np.eye(len(q)) + omega + omega @ omega / 2)
    return 1.5 * q - 0.5 * q @ q.T @ q


class Blocks:
    def __init__(self, parts):
        self.parts, self.k = parts, 0
        self.q = [np.eye(part.stop - part.start) for part in parts]
        self.s, self.roots = [0 * q for q in self.q], [q / math.sqrt(1 + 3e-4) for q in self.q]

    def whiten(self, x, t):
        return np.concatenate([r @ x[p] for r, p in zip(self.roots, self.parts, strict=True)])

    def refresh(self, x):
        self.k += 1
        x = x / math.sqrt(np.sum(x * x) / len(x))
        for i, part in enumerate(self.parts):
            self.s[i] += max(0.05, 1 / self.k) * (x[part] @ x[part].T - self.s[i])
            self.q[i] = q = turn(self.q[i], self.s[i])
            e = np.maximum(np.diag(q.T @ self.s[i] @ q), 0)
            self.roots[i] = q @ np.diag((e + 1 / self.k**2 + 3e-4) ** -0.5) @ q.T


class Diagonal:
    s = 0.0

    def whiten(self, x, t):
        return x / np.sqrt(self.s + 1 / t**2 + 3e-4)

    def learn(self, x, t, activity):
        rows = np.sum(x * x, 1, keepdims=True)
        self.s = self.s + activity * max(0.002, 1 / t) * (rows / rows.mean() - self.s)


class AutoShampoo:
    def __init__(self, w, matrix, table=False):
        self.w, self.matrix, self.table = np.array(w, "float64"), matrix, table
        self.v = self.usual = self.m = 0
        if matrix:
            (m, n), axes = matrix, sum(axis > 1 for axis in self.w.shape)
            cuts = cut(m, table or (m > 6 * n and axes == 2)), cut(n, n > 6 * m)
            cuts = (None, None) if n == 1 else cuts
            self.left, self.right = (Blocks(parts) if parts else Diagonal() for parts in cuts)

    def step(self, g, t, rate, decay):
        self.t = t
        size = np.sqrt(np.mean(g * g)) if self.matrix else np.abs(g)
        self.v = self.v + max(0.02, 1 / t) * (size**2 - self.v)
        bounded = np.where(self.usual > 0, np.minimum(size, 100 * self.usual), size)
        self.usual = self.usual + (bounded - self.usual) / t
        if self.matrix and not size:
            return
        activity = np.minimum(1, size / (1e-4 * self.usual + 1e-300))
        if self.matrix:
            u = self.direction(g.reshape(self.matrix), size, activity, decay)
        else:
            u = 15 * g / np.sqrt(self.v + 1e-300)
        fade = min(1, 200 / t)
        u, lead = activity * min(1, t / 50) * fade**0.65 * u, 0.2 * fade**0.35
        self.m = (self.m + u) * t / (t + 3 * activity)
        self.w = self.w - rate * (lead * u + (1 - lead) * 3 * activity / t * self.m)

    def direction(self, g, size, activity, decay):
        t, left, right = self.t, self.left, self.right
        if t > 1 and (t < 10 or t % (4 if t <= 200 else 16) == 0):
            for side, x in [(left, right.whiten(g.T, t).T), (right, left.whiten(g, t).T)]:
                if isinstance(side, Blocks):
                    side.refresh(x)
        wanted = (240 if self.table else 120) / g.size**0.25
        rms = math.sqrt(np.mean(self.w**2)) + 1e-300
        growth = math.sqrt(min(t, 6000)) * min(1, g.size / 512**2) ** 0.25
        penalty = decay * min(0.12 * growth / wanted, 0.05 / rms)
        if self.w.ndim >= 4 and self.w.shape[-2] <= 4:
            penalty = 0
        pull = penalty * self.w.reshape(self.matrix)
        sides = sorted((right, left), key=lambda side: isinstance(side, Diagonal))
        eta = 1 if len(g) < 64 else min(1, 200 / t) ** 2
        u, pull = g / math.sqrt(self.v) + eta * pull, (1 - eta) * pull
        if sides[-1] is right:
            pull = pull / right.whiten(np.ones((g.shape[1], 1)), t).T
        for side in sides:
            u = u + pull if side is left else u
            u = u.T if side is right else u
            if isinstance(side, Diagonal):
                side.learn(u, t, activity)
            u = side.whiten(u, t)
            u = u.T if side is right else u
        u *= wanted * size / math.sqrt(self.v) / math.sqrt(np.mean(u * u))
        return u.reshape(self.w.shape)
