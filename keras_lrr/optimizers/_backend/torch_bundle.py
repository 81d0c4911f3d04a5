"""Many torch tensors that a rule can treat as one, so that a GPU gets few kernel launches."""

from typing import Any

import torch

from keras_lrr.optimizers._backend import hooks


def _foreach(name: str) -> Any:
    function = hooks.private(f"foreach_{name}")

    def method(self: "Bundle", *others: Any, **scalars: float) -> "Bundle":
        arguments = [x.tensors if isinstance(x, Bundle) else float(x) for x in others]
        result = function(self.tensors, *arguments, **{k: float(v) for k, v in scalars.items()})
        return self if name.endswith("_") else Bundle(list(result))

    return method


class Bundle:
    """Has the few tensor methods that the element-wise rules use."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors, self.dtype = tensors, tensors[0].dtype

    __add__, __sub__ = _foreach("add"), _foreach("sub")
    __mul__ = __rmul__ = _foreach("mul")
    __iadd__ = add_ = _foreach("add_")
    __imul__, lerp_ = _foreach("mul_"), _foreach("lerp_")
    addcmul_, addcdiv_ = _foreach("addcmul_"), _foreach("addcdiv_")
    sqrt, rsqrt = _foreach("sqrt"), _foreach("rsqrt")
    clamp_min_, copy_ = _foreach("clamp_min_"), _foreach("copy_")
