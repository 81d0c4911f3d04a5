"""The update rules in float64 NumPy, written from the specification and for clarity alone."""

import math

import numpy as np
import oracle_auto


def matrix_shape(shape):
    axes = [a for a in shape if a != 1]
    if len(axes) < 2 or 0 in axes:
        return None
    if len(axes) == 3:
        early, late = (axes[0], axes[1] * axes[2]), (axes[0] * axes[1], axes[2])
        return early if max(early) / min(early) < max(late) / min(late) else late
    return math.prod(axes[:-1]), axes[-1]


def blocks(side, block_size):
    if block_size is None:
        return [slice(0, side)]
    size = 1 if side > 8192 else math.ceil(side / math.ceil(side / block_size))
    return [slice(start, min(start + size, side)) for start in range(0, side, size)]


def inverse_root(matrix, epsilon, power=-0.25):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, epsilon) ** power) @ vectors.T


class AdaGrad:
    def __init__(self, w, config, h0=None):
        self.w, self.c = np.array(w, "float64"), config
        self.h = np.full(self.w.shape, h0 or config["epsilon"])

    def step(self, g, t, rate, decay):
        if not self.c["decoupled"]:
            g, decay = g + decay * self.w, 0
        self.w = self.w - rate * (self.direction(g, t) + decay * self.w)

    def direction(self, g, t):
        self.h = self.h + g * g
        return (math.sqrt(t) if self.c["reschedule"] else 1) * g / np.sqrt(self.h)


class Shampoo(AdaGrad):
    def __init__(self, w, config):
        super().__init__(w, config, h0=1e-10 if config["epsilon"] else 1e-300)
        self.shape = matrix_shape(self.w.shape)
        self.bounded = self.mean = 0
        if self.shape:
            self.blocks = [blocks(side, config["block_size"]) for side in self.shape]
            self.roots = [[np.eye(b.stop - b.start) for b in side] for side in self.blocks]
            self.factors = [[(config["epsilon"] or 0) * eye for eye in side] for side in self.roots]

    def direction(self, g, t):
        if not self.shape:
            return super().direction(g, t)
        c, g = self.c, g.reshape(self.shape)
        if t < c["statistics_interval"] or t % c["statistics_interval"] == 0:
            for side, rows in enumerate((g, g.T)):
                for factor, block in zip(self.factors[side], self.blocks[side], strict=True):
                    start = (c["epsilon"] or 0) * np.eye(len(factor))
                    factor[:] = start + c["statistics_decay"] * (factor - start)
                    factor += rows[block] @ rows[block].T
        if (t < c["root_interval"] and math.log2(t).is_integer()) or t % c["root_interval"] == 0:
            power = -0.5 if c["squared"] else -0.25
            for side, factors in enumerate(self.factors):
                share = 0 if c["epsilon"] else 3e-2 if c["squared"] else 1e-4
                added = share * sum(map(np.trace, factors)) / g.shape[side]
                self.roots[side] = [
                    inverse_root(f + added * np.eye(len(f)), c["epsilon"] or added, power)
                    for f in factors
                ]
        beta = c["momentum"]
        self.mean = beta * self.mean + (1 - beta) * g
        u = beta * self.mean + (1 - beta) * g
        for roots, parts in zip(self.roots, self.blocks, strict=True):
            u = np.concatenate([r @ u[b] for r, b in zip(roots, parts, strict=True)]).T
        if c["statistics_decay"] < 1 and not c["squared"]:
            t = min(t, c["statistics_interval"] / (1 - c["statistics_decay"]))
        if c["squared"]:
            u = u * 1.5 * g.size**0.25 / (math.sqrt(t) * max(np.linalg.norm(u), 1e-10))
        elif c["max_update_ratio"] is not None:
            bound = c["max_update_ratio"] * math.sqrt(c["statistics_interval"]) * g.size**0.25
            if (norm := math.sqrt(t) * np.linalg.norm(u)) > bound:
                u, self.bounded = u * bound / norm, self.bounded + 1
        return (math.sqrt(t) if c["reschedule"] else 1) * u.reshape(self.w.shape)


class Adam(AdaGrad):
    def __init__(self, w, config):
        super().__init__(w, config | {"decoupled": True})
        self.m = self.v = 0.0
        self.b1, self.b2, self.epsilon = config["beta_1"], config["beta_2"], config["epsilon"]

    def direction(self, g, t):
        self.m = self.b1 * self.m + (1 - self.b1) * g
        self.v = self.b2 * self.v + self.surprise(g)
        return self.m / (1 - self.b1**t) * self.scale(t)

    def surprise(self, g):
        return (1 - self.b2) * g * g

    def scale(self, t):
        return 1 / (np.sqrt(self.v / (1 - self.b2**t)) + self.epsilon)


class AdaBelief(Adam):
    def surprise(self, g):
        return (1 - self.b2) * (g - self.m) ** 2 + self.epsilon


class RAdam(Adam):
    def scale(self, t):
        top = 2 / (1 - self.b2) - 1
        rho = top - 2 * t * self.b2**t / (1 - self.b2**t)
        if rho <= 5:
            return 1
        r = math.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
        return r * math.sqrt(1 - self.b2**t) / (np.sqrt(self.v) + self.epsilon)


RULES = {
    "AutoShampoo": lambda w, config: oracle_auto.AutoShampoo(w, matrix_shape(np.shape(w))),
    "AdaGradW": AdaGrad,
    "ShampooW": Shampoo,
    "Shampoo": Shampoo,
    "WuCAdam": Adam,
    "RAdam": RAdam,
    "AdaBelief": AdaBelief,
}


def warmup_cosine(step, config):
    s, warmup, total = step + 1, config["warmup_steps"], config["total_steps"]
    low, high = config["learning_rate"], config["max_learning_rate"]
    if s <= warmup:
        return high * s / warmup
    if total is not None and s >= total:
        return low
    half_period = config["half_period_steps"] or (total - warmup) / (2 * config["cycles"] - 1)
    return low + (high - low) * (1 + math.cos(math.pi * (s - warmup) / half_period)) / 2


def clipped(gradients, config):
    def shrink(g, norm, limit):
        return g * limit / max(norm, limit)

    if config["clipnorm"]:
        return {i: shrink(g, np.sqrt(np.sum(g * g)), config["clipnorm"]) for i, g in gradients}
    if config["global_clipnorm"]:
        norm = np.sqrt(sum(np.sum(g * g) for _, g in gradients))
        return {i: shrink(g, norm, config["global_clipnorm"]) for i, g in gradients}
    limit = config["clipvalue"] or np.inf
    return {i: np.clip(g, -limit, limit) for i, g in gradients}


def run(optimizer, weights, history, excluded=(), first_step=1, seen=0):
    """The oracle of each weight after `history`, a list of gradients (or None) for each step."""
    config = optimizer.get_config()
    oracles = [RULES[type(optimizer).__name__](w, config) for w in weights]
    counts = [seen] * len(weights)
    for t, gradients in enumerate(history, first_step):
        rate = warmup_cosine(t - 1, config) if "cycles" in config else config["learning_rate"]
        given = [(i, np.array(g, "float64")) for i, g in enumerate(gradients) if g is not None]
        for i, g in clipped(given, config).items():
            counts[i] += 1
            oracles[i].step(g, counts[i], rate, 0 if i in excluded else config["weight_decay"] or 0)
    return oracles
