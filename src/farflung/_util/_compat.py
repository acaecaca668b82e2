"""Every private name of torch that farflung uses, each with a public fallback for a torch that lacks it."""

import contextlib
import logging
import math
import operator
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from farflung._util.trees import tensors_in


def _private(path: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        warnings.warn(f"torch {torch.__version__} has no {path}, so farflung takes a slower way.", stacklevel=2)
        return fallback


def _one_by_one(method: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Sequence[Tensor], Sequence[Tensor]], Any]:
    return lambda targets, sources: [method(*pair) for pair in zip(targets, sources, strict=True)]


copy_each_ = _private("torch:_foreach_copy_", _one_by_one(Tensor.copy_))
add_each_ = _private("torch:_foreach_add_", _one_by_one(Tensor.add_))

# Without these, AdamW takes its ordinary step, vmap keeps torch's own rules, and a trace shows one thread.
fused_adamw_ = _private("torch:_fused_adamw_", None)
_FUNCTORCH = ("current_level", "maybe_get_level", "maybe_get_bdim", "_add_batch_dim")
vmap_level, level_of, vmap_axis_of, with_vmap_axis = (_private(f"torch._C._functorch:{n}", None) for n in _FUNCTORCH)
CAN_UNWRAP_VMAP = all((vmap_level, level_of, vmap_axis_of, with_vmap_axis))
profiler_config = _private("torch._C._profiler:_ExperimentalConfig", lambda **options: None)

_IS_AMD = hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
_GAINS_FROM_ONEDNN = _IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.enabled
onednn_linear = _private("torch:ops.mkldnn._linear_pointwise.default", None) if _GAINS_FROM_ONEDNN else None

BatchNorm: Any = _private(
    "torch.nn.modules.batchnorm:_BatchNorm", nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
)
Convolution: Any = _private(
    "torch.nn.modules.conv:_ConvNd",
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d,
)


def _content(tensor: Tensor) -> object:
    return hash(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()), tensor.grad_fn


version_of: Callable[[Tensor], object] = (
    operator.attrgetter("_version") if _private("torch:Tensor._version", None) else _content
)
"""A value that changes when the tensor is changed in place."""


def _allocated(kind: Any, shape: Sequence[int], strides: Sequence[int] | None, **options: Any) -> Any:
    strides = strides or torch.empty(shape, device="meta").stride()
    return Tensor.__new__(kind, torch.empty_strided(shape, strides, **options))


without_storage = _private("torch:Tensor._make_wrapper_subclass", _allocated)
"""An instance of a subclass of Tensor that has a shape and strides, and whose values are never read."""

_DispatchMode: Any = _private("torch.utils._python_dispatch:TorchDispatchMode", contextlib.nullcontext)


class DispatchMode(_DispatchMode):  # type: ignore[misc]
    """Intercepts torch's operators. The fallback intercepts none, which leaves meta tensors to torch's own kernels."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under it, and the guard against that would double the cost of a call.

    @staticmethod
    def mutates(func: Any) -> bool:
        return bool(func._schema.is_mutable)

    @staticmethod
    def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Gives the arguments that this call changes in place."""
        parameters = func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        return list(tensors_in(written))

    @staticmethod
    def returns_a_value(func: Any) -> bool:
        return bool(func._schema.returns)


def _registry(register: Callable[[nn.Module], object]) -> Callable[[nn.Module], dict[Any, Any]]:
    """Gives access to the dict that a public method of modules fills. Trying the method finds it, under any name."""
    register(module := nn.Module())
    return operator.attrgetter(next(name for name, value in vars(module).items() if isinstance(value, dict) and value))


MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
own_buffers = _registry(lambda module: module.register_buffer("any", None))
own_parameters = _registry(lambda module: module.register_parameter("any", None))
own_children = _registry(lambda module: module.add_module("any", None))
forward_pre_hooks = _registry(lambda module: module.register_forward_pre_hook(print))
_HOOKS = (
    _registry(lambda module: module.register_forward_hook(print)),
    forward_pre_hooks,
    _registry(lambda module: module.register_full_backward_hook(print)),
    _registry(lambda module: module.register_full_backward_pre_hook(print)),
)


def hook_registries(module: nn.Module) -> list[dict[Any, Any]]:
    return [hooks(module) for hooks in _HOOKS]


has_global_hooks: Callable[[], bool] = _private("torch.nn.modules.module:_has_any_global_hook", lambda: True)


def _filled_by(register: Callable[[Any], RemovableHandle]) -> Any:
    """Gives the dict of hooks that a public function fills."""
    with register(print) as handle:
        return handle.hooks_dict_ref()


_OPTIMIZER_HOOKS = [
    _filled_by(register_optimizer_step_pre_hook),
    _filled_by(register_optimizer_step_post_hook),
]


def has_global_optimizer_hooks() -> bool:
    return any(_OPTIMIZER_HOOKS)


_script = _private("torch.jit:script", None)  # Public, but on its way out.


def without_python(graph: fx.Graph, kept: Sequence[fx.Node]) -> Callable[..., Any]:
    """A graph of operators, as one call that does not hold Python's lock. Nothing is fused.

    Nodes whose results are not used are dropped, unless they are `kept`.
    """

    def spelled_out(value: Any) -> Any:
        is_special = isinstance(value, float) and not math.isfinite(value)
        return graph.call_function(float, (str(value),)) if is_special else value

    if _script is None:
        return fx.GraphModule({}, graph)
    for node in graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)  # The interpreter chooses overloads itself.
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), spelled_out)
    # To let go of an input, the interpreter would take Python's lock each time. So it hands them all back.
    [output] = graph.find_nodes(op="output")
    [results] = output.args
    output.args = ((results, (*graph.find_nodes(op="placeholder"), *kept)),)
    with warnings.catch_warnings(action="ignore"):
        script = _script(fx.GraphModule({}, graph)).forward
    output.args = (results,)

    def run(*inputs: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return script(*inputs)[0]

    return run


def _tensor_hooks(attribute: str, register: Callable[[Tensor, Any], Any]) -> Callable[[Tensor], list[Any]]:
    def by_handle(tensor: Tensor) -> Any:
        return _filled_by(lambda hook: register(tensor, hook))

    hooks_of = operator.attrgetter(attribute) if _private(f"torch:Tensor.{attribute}", None) else by_handle
    return lambda tensor: list((hooks_of(tensor) or {}).values()) if tensor.requires_grad else []


gradient_hooks = _tensor_hooks("_backward_hooks", Tensor.register_hook)
accumulation_hooks = _tensor_hooks("_post_accumulate_grad_hooks", Tensor.register_post_accumulate_grad_hook)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(gradient_hooks(tensor) or accumulation_hooks(tensor))


def without_capturing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function that uses the graphs which Dynamo has of this one, and runs as Python where no guards hold."""
    looking_up: Callable[..., Any] = _private("torch._dynamo:run", lambda same: same)(function)
    return looking_up


def forget_graphs(code: CodeType) -> None:
    """Dynamo's graphs of a function would otherwise stay for good."""
    _private("torch._dynamo:reset_code", id)(code)


@contextlib.contextmanager
def strict_dynamo(most_captures: int) -> Iterator[None]:
    """Inside it, Dynamo guards all that it can, and refuses what it would only imitate."""
    # Hugging Face adds these to loggers. They have had their say in the first step.
    said_once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    patch = pkgutil.resolve_name("torch._dynamo.config:patch")(
        recompile_limit=most_captures,
        skip_guards_on_constant_func_defaults=False,
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        specialize_float=True,
        suppress_errors=False,
        trace_numpy=False,
        ignore_logger_methods=said_once,
    )
    # Dynamo's first use turns the validation of distributions off for good.
    validates = torch.distributions.Distribution._validate_args
    pkgutil.resolve_name("torch._dynamo.eval_frame:TorchPatcher").patch()
    torch.distributions.Distribution.set_default_validate_args(validates)
    with patch:
        yield


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def _being_captured() -> Any:
    return pkgutil.resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx().output


def objects_read() -> list[Any]:
    """For a backend of Dynamo: gives the Python objects that the code has used, and those through which it got them."""
    output = _being_captured()
    scope = {"L": output.local_scope, "G": output.global_scope}
    scope |= pkgutil.resolve_name("torch._dynamo.guards:_get_closure_vars")()
    sources = [guard.originating_source for guard in output.guards]
    expressions = set()
    while sources:
        source = sources.pop()
        expressions.add(source.name() if callable(source.name) else source.name)
        sources += filter(None, [getattr(source, "base", None)])
    found = list(output.side_effects.keepalive)
    for expression in expressions:
        with contextlib.suppress(Exception):  # Some guards are on torch's state, and name no object.
            found.append(eval(expression, scope))
    return found


def lasting_effects() -> Iterator[str]:
    """For a backend of Dynamo: names what the code that is being captured does beside its graph."""
    output = _being_captured()
    effects = output.side_effects
    if output.random_calls:
        yield "draws from Python's generator"
    if effects.tensor_hooks or output.backward_state:
        yield "has a hook for the backward pass"
    objects = {id(each): each for each in effects.keepalive}
    for key, variable in effects.id_to_variable.items():
        is_new = type(variable.mutation_type).__name__.endswith("New")
        is_torchs = type(variable).__name__ == "TorchFunctionModeStackVariable"  # As after `with torch.device(...)`.
        if is_new or is_torchs or not effects.is_modified(variable):
            continue
        stores = effects.store_attr_mutations.get(variable, {})
        if not _ends_as_it_began(objects.get(key), variable, stores):
            yield f"changes {_described(objects.get(key), stores)}"


def _described(value: object, stores: dict[str, Any]) -> str:
    if "cell_contents" in stores:
        return "a nonlocal variable"
    if stores:
        return str(next(iter(stores)))
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)[:3]}, as assigning to a buffer or a batch does"
    return f"a lasting {type(value).__name__}"


def _ends_as_it_began(value: Any, variable: Any, stores: dict[str, Any]) -> bool:
    """Whether it is a list that is empty again, or an object whose attributes are the same constants again."""
    if type(value) is list:  # Dynamo guards its length.
        return not (value or variable.items)
    if type(variable).__name__ != "UserDefinedObjectVariable":
        return False
    guards = pkgutil.resolve_name("torch._dynamo.guards")
    for name, stored in stores.items():
        if not (stored.is_python_constant() and stored.as_python_constant() is getattr(value, name, stored)):
            return False
        guards.install_guard(guards.AttrSource(variable.source, name).make_guard(guards.GuardBuilder.ID_MATCH))
    return bool(stores)


def inductor(graph: fx.Graph, examples: Sequence[Tensor], kept: Sequence[Any]) -> Callable[..., Any]:
    """Compiles a graph of operators, but for the `kept` ones, which keep their own kernels."""
    lowering = pkgutil.resolve_name("torch._inductor.lowering")
    compile_fx = pkgutil.resolve_name("torch._inductor.compile_fx:compile_fx")
    table = pkgutil.resolve_name("torch._inductor.decomposition:select_decomp_table")()
    decompositions = {target: rule for target, rule in table.items() if target not in kept}
    # Only with a wrapper in C++ do the kernels let other threads run. Patterns would replace the kept operators.
    options = {"cpp_wrapper": True, "pattern_matcher": False}
    before = dict(lowering.lowerings)
    try:
        lowering.lowerings.update({target: lowering.fallback_handler(target, False) for target in kept})
        compiled: Callable[..., Any] = compile_fx(
            fx.GraphModule({}, graph),
            list(examples),
            config_patches=options,
            decompositions=decompositions,
        )
    finally:
        lowering.lowerings.update(before)
    return compiled


def raw_environment() -> Mapping[bytes, bytes]:
    """Gives the environment's variables without decoding each, which would take a tenth of a small step."""
    return getattr(os.environb, "_data", os.environb)


def xla_is_open() -> bool:
    return bool(_private("torch_xla:_XLAC._xla_runtime_is_initialized", bool)())


def is_compiled(value: object) -> bool:
    """Whether it is a module or function that `torch.compile` gave. Asking so does not import the compiler."""
    return type(value).__module__.startswith("torch._dynamo") or hasattr(value, "_torchdynamo_orig_callable")


def kept_in_float32(model: nn.Module) -> set[str]:
    """Parts of the names of the tensors that a Hugging Face model keeps out of bfloat16."""
    return {name for part in model.modules() for name in getattr(part, "_keep_in_fp32_modules_strict", None) or ()}


class ToldOfOverflows:
    """A `GradScaler` always calls such an optimizer's `step`, and sets `grad_scale` and `found_inf` on it first."""

    _step_supports_amp_scaling = True
