"""For each torch call that the engine knows, the nodes that it stands for.

A handler has the call's own signature, after the recorder. A call that does not fit it is refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchclinic._core.containers import tensors_in
from torchclinic.ensemble.graph.activations import ACTIVATIONS
from torchclinic.ensemble.graph.recording import Recorder, Term, require

_ACROSS = "across the samples of a batch"


def _numbered(term: Term) -> Tensor:
    return torch.arange(term.width, device="cpu").view(term.shape)


def _axis(term: Term, dim: Any) -> int:
    """A dimension of the tensor, as one of `term.shape`."""
    require(type(dim) is int and term.shape, _ACROSS)
    axis = dim % (len(term.shape) + term.has_rows) - term.has_rows
    require(axis >= 0, _ACROSS)
    return axis


def _as(r: Recorder, term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == dtype:
        return term
    require(not term.learns, "to change the dtype of what has a gradient")
    return r.add("cast", [term], dtype, dtype=dtype)


def cast(r: Recorder, input: Tensor, *_: Any, **__: Any) -> Term:
    require(isinstance(r.result, Tensor))
    require(r.result.device == input.device, "to move a tensor to another device")
    return _as(r, r.term(input), r.result.dtype)


def rearrange(r: Recorder, input: Tensor, *args: Any, **kwargs: Any) -> Term | list[Term]:
    """Any call that only moves entries about. Doing it to the entries' numbers shows how."""
    require(not list(tensors_in((args, kwargs))), "with a tensor as an index")
    require(not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())))
    term = r.term(input)
    require(input.shape == (r.rows,) * term.has_rows + term.shape)  # not so after `squeeze_`
    require(r.func.__name__ != "transpose_")
    numbers = torch.arange(input.numel(), device="cpu").view(input.shape)
    found = r.func(numbers, *args, **kwargs)

    def part(entries: Tensor) -> Term:
        if not term.has_rows:
            return r.pick(term, entries)
        require(entries.shape[:1] == (r.rows,) and entries.numel(), _ACROSS)
        within = entries.reshape(r.rows, -1) - numbers.view(r.rows, -1)[:, :1]
        require((within == within[0]).all() and within.max() < term.width, _ACROSS)
        return r.pick(term, entries[0])

    return part(found) if isinstance(found, Tensor) else list(map(part, found))


def transpose(r: Recorder, input: Tensor) -> Term:
    """Of a weight, which a product then reads as it lies."""
    require(not (term := r.term(input)).has_rows and input.ndim == 2, _ACROSS)
    return replace(r.pick(term, _numbered(term).T), transposes=term)


def join(r: Recorder, tensors: Sequence[Tensor], dim: int = 0, **alias: int) -> Term:
    """`cat` and `stack`."""
    require(alias.keys() <= {"axis"})
    terms = [_as(r, r.term(tensor), r.result.dtype) for tensor in tensors]
    require(all(term.has_rows for term in terms))
    axis = _axis(replace(terms[0], shape=r.result.shape[1:]), alias.get("axis", dim))
    starts = [sum(term.width for term in terms[:index]) for index in range(len(terms) + 1)]
    numbers = [_numbered(term) + start for term, start in zip(terms, starts, strict=False)]
    return r.pick(r.add("cat", terms, shape=starts[-1:]), r.func(numbers, axis))


def _combine(r: Recorder, operator: str, *terms: Term) -> Term:
    """Entry by entry, with torch's broadcasting."""
    has_rows = any(term.has_rows for term in terms)
    ndim = max(len(term.shape) + term.has_rows for term in terms) - has_rows
    shaped = []
    for term in terms:
        if term.has_rows:
            require(len(term.shape) == ndim, _ACROSS)
        elif len(term.shape) > ndim:
            require(term.shape[0] == 1, "on a tensor that has rows, and does not come from x")
            term = replace(term, shape=term.shape[1:])
        shaped.append(term)
    shape = torch.broadcast_tensors(*map(_numbered, shaped))[0].shape
    alike = [t if t.width == 1 else r.pick(t, _numbered(t).expand(shape)) for t in shaped]
    return r.add(operator, alike, shape=shape)


def arithmetic(operator: str, order: int, r: Recorder, input: Any, other: Any) -> Term:
    dtype = r.result.dtype
    require(dtype != torch.bool)
    terms = [
        _as(r, r.term(each), dtype) if isinstance(each, Tensor) else r.number(each, dtype)
        for each in (input, other)[::order]
    ]
    return _combine(r, operator, *terms)


def negate(r: Recorder, input: Tensor) -> Term:
    return arithmetic("mul", 1, r, input, -1)


def power(r: Recorder, input: Tensor, exponent: Any = 2) -> Term:
    require(type(exponent) in (int, float) and exponent)
    if exponent == 2:
        return arithmetic("mul", 1, r, input, input)
    return activation("power", r, input, exponent)


def addcmul(r: Recorder, input: Tensor, tensor1: Tensor, tensor2: Tensor) -> Term:
    product = arithmetic("mul", 1, r, tensor1, tensor2)
    return _combine(r, "add", _as(r, r.term(input), product.dtype), product)


def columns(r: Recorder, tensors: Sequence[Tensor]) -> Term:
    """`hstack` and `column_stack`, where they give a table."""
    require(r.result.ndim == 2)
    terms = [_as(r, r.term(tensor), r.result.dtype) for tensor in tensors]
    require(all(term.has_rows for term in terms))
    return r.add("cat", terms, shape=r.result.shape[1:])


def _product(r: Recorder, input: Tensor, weight: Tensor, inputs_first: bool, *bias: Term) -> Term:
    x, matrix = r.term(input), r.term(weight)
    require(x.has_rows and not matrix.has_rows and weight.ndim == 2)
    require(x.shape and x.width == x.shape[-1], "on more than one vector for each sample")
    if matrix.transposes:
        matrix, inputs_first = matrix.transposes, not inputs_first
    operator = "matmul" if inputs_first else "linear"
    return r.add(operator, [x, matrix, *bias], shape=r.result.shape[1:])


def _affine(r: Recorder, x: Term, weight: Tensor | None, bias: Tensor | None) -> Term:
    for operator, operand in (("mul", weight), ("add", bias)):
        x = x if operand is None else _combine(r, operator, x, _as(r, r.term(operand), x.dtype))
    return x


def linear(r: Recorder, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Term:
    if bias is not None and bias.shape == weight.shape[:1] and not r.term(bias).has_rows:
        return _product(r, input, weight, False, r.term(bias))
    return _affine(r, _product(r, input, weight, False), None, bias)


def matmul(r: Recorder, input: Tensor, other: Tensor) -> Term:
    return _product(r, input, other, True)


def activation(name: str, r: Recorder, input: Tensor, *args: Any, **kwargs: Any) -> Term:
    defaults = ACTIVATIONS[name].options
    given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
    require(given.keys() == defaults.keys() and len(args) <= len(defaults))
    require(isinstance(input, Tensor) and input.is_floating_point())
    return r.add(name, [r.term(input)], *given.values())


def softmax(name: str, r: Recorder, input: Tensor, dim: Any = None, **others: Any) -> Term:
    term = r.term(input)
    dim = 1 if dim is None and input.ndim == 2 else dim
    require(others.get("dtype") is None and others.get("out") is None)
    require(term.shape[_axis(term, dim)] == term.width, "on more than one vector for each sample")
    return r.add(name, [term])


def glu(r: Recorder, input: Tensor, dim: int = -1) -> Term:
    term = r.term(input)
    value, gate = (r.pick(term, half) for half in _numbered(term).chunk(2, _axis(term, dim)))
    return r.add("mul", [value, r.add("sigmoid", [gate])])


def prelu(r: Recorder, input: Tensor, weight: Tensor) -> Term:
    require(input.ndim == 2 or weight.numel() == 1)
    positive = r.add("relu", [x := r.term(input)])
    slope = replace(r.term(weight), shape=(weight.numel(),) if input.ndim == 2 else ())
    return r.add("add", [positive, _combine(r, "mul", r.add("sub", [x, positive]), slope)])


def total(is_mean: bool, r: Recorder, input: Tensor, dim: Any = None, keepdim: Any = False) -> Term:
    require(input.is_floating_point())
    axis = _axis(term := r.term(input), dim)
    sizes = math.prod(term.shape[:axis]), term.shape[axis]
    summed = r.add("sum", [term], *sizes, shape=r.result.shape[term.has_rows :])
    return r.add("div", [summed, r.number(sizes[1], term.dtype)]) if is_mean else summed


def dropout(r: Recorder, input: Tensor, p: float, training: bool) -> Term:
    require(p < 1)
    return r.add("dropout", [r.term(input)], p) if training and p else r.term(input)


def layer_norm(
    r: Recorder,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    centres: bool = True,
) -> Term:
    require((term := r.term(input)).has_rows and len(normalized_shape) < input.ndim, _ACROSS)
    require(math.prod(normalized_shape) == term.width, "on more than one vector for each sample")
    return _affine(r, r.add("layer_norm", [term], eps, centres), weight, bias)


def rms_norm(
    r: Recorder, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Term:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return layer_norm(r, input, normalized_shape, weight, None, eps, centres=False)


def batch_norm(
    r: Recorder,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Term:
    require((term := r.term(input)).has_rows and input.ndim == 2, "on more than two dimensions")
    running = [r.term(each) for each in (running_mean, running_var) if each is not None]
    require(all(r.nodes[t.position].operator == "tensor" and not t.learns for t in running))
    # Without running statistics, a score would depend on how its rows are divided.
    require(len(running) == 2, "without running statistics")
    if training:
        normal = r.add("batch_norm", [term, *running], momentum, eps)
    else:
        scale = r.add("rsqrt", [r.add("add", [running[1], r.number(eps, term.dtype)])])
        normal = r.add("mul", [r.add("sub", [term, running[0]]), scale])
    return _affine(r, normal, weight, bias)


def add(r: Recorder, input: Any, other: Any) -> Term:
    if r.result is input and id(input) in r.names and type(other) is int:
        require(not input.is_floating_point(), "to change a parameter or a buffer")
        r.add("count", [r.term(input)], other)  # as BatchNorm counts its batches
        return r.term(input)
    return arithmetic("add", 1, r, input, other)


def embedding(
    r: Recorder, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Term:
    unusual = [key for key in ("max_norm", "scale_grad_by_freq", "sparse") if options.get(key)]
    require(not unusual and options.get("max_norm") is None, f"with {', '.join(unusual)}")
    labels, table = _as(r, r.term(input), torch.long), r.term(weight)
    require(labels.has_rows and not table.has_rows)
    settings = len(weight), padding_idx
    return r.add("embedding", [table, labels], *settings, shape=r.result.shape[1:])


_MOVES = ["getitem", "chunk", "split", "unbind", "narrow", "select", "transpose", "permute"]
_MOVES += ["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"]

LAYERS: dict[str, Callable[..., Any]] = {
    **{name: partial(activation, name) for name in ACTIVATIONS},
    "relu": lambda r, input: r.add("relu", [r.term(input)]),
    **{name: partial(softmax, name) for name in ("softmax", "log_softmax")},
    **{f.__name__: f for f in (linear, matmul, embedding, dropout, glu, prelu)},
    **{f.__name__: f for f in (layer_norm, rms_norm, batch_norm)},
}
CALLS: dict[str, Callable[..., Any]] = {
    **LAYERS,
    **dict.fromkeys(_MOVES, rearrange),
    **dict.fromkeys(("T", "mT", "t"), transpose),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), join),
    **dict.fromkeys(("float", "double", "long", "int", "to", "type_as", "type"), cast),
    **dict.fromkeys(("contiguous", "clone"), cast),
    **dict.fromkeys(("pow", "square"), power),
    **dict.fromkeys(("hstack", "column_stack"), columns),
    "addcmul": addcmul,
    "clip": partial(activation, "clamp"),
    **dict.fromkeys(("add", "iadd", "radd"), add),
    **dict.fromkeys(("sub", "isub"), partial(arithmetic, "sub", 1)),
    **dict.fromkeys(("mul", "imul", "rmul"), partial(arithmetic, "mul", 1)),
    **dict.fromkeys(("div", "idiv", "truediv", "itruediv"), partial(arithmetic, "div", 1)),
    **dict.fromkeys(("rdiv", "rtruediv"), partial(arithmetic, "div", -1)),
    "rsub": partial(arithmetic, "sub", -1),
    "neg": negate,
    "mm": matmul,
    "sum": partial(total, False),
    "mean": partial(total, True),
    "detach": lambda r, input: r.add("detach", [r.term(input)]),
}
