"""Tracing the update, gradients and optimiser included, and compiling it with torch's Inductor."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from sb3_neuroflow.algorithm.update import Update


def state_of(update: Update) -> list[Tensor]:
    policy = update.policy
    moments = [tensor for descent in update.descents for tensor in descent.tensors()]
    return [*policy.parameters(), *policy.buffers(), *moments]


def compile_update(update: Update, example: tuple[Any, ...]) -> Callable[..., Any]:
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, spec = tree_flatten(example)
    state = state_of(update)
    kept = [tensor.detach().clone() for tensor in state]

    def traced(state: list[Tensor], leaves: list[Any]) -> list[Tensor]:
        given = iter(leaves)
        return [x for x in update(*tree_unflatten([x if x is None else next(given) for x in tree_flatten(example)[0]], spec)) if x is not None]

    leaves = [x for x in leaves if x is not None]
    graph = make_fx(traced)(state, leaves)
    for tensor, value in zip(state, kept):
        tensor.detach().copy_(value)
    graph.graph.set_codegen(th.fx.graph.CodeGen()); graph.recompile()
    state = [t.detach() for t in state]
    with th.no_grad():
        fast = th._inductor.compile(graph, [*state, *leaves], options={"cpp.threads": 1, "size_asserts": False})

    def run(w, *rest):
        with th.no_grad():
            out = fast(*state, *w.observations.values(), *[x for x in (*w[1:], *rest) if x is not None])
        return (*out, None)[:3]
    return run
