"""Every private or undocumented name of Numba, numba-cuda and llvmlite that `lowering` uses, and every patch.

Check this module when one of them is upgraded. Each assumption has a test in `test_numba_internals.py`.
"""

import contextlib
import ctypes
import functools
import inspect
import operator
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from numba.core import errors as numba_errors
from numba.core.typing.templates import builtin_registry as numba_registry
from numba.cuda import codegen, cudaimpl, debuginfo, dispatcher, lowering, nvvmutils, serialize, types
from numba.cuda.codegen import CUDACodeLibrary as CodeLibrary
from numba.cuda.compiler import CUDABytecodeInterpreter
from numba.cuda.core import (
    base,
    bytecode,
    ir_utils,
    postproc,
    sigutils,
    targetconfig,
    typeinfer,
    untyped_passes,
)
from numba.cuda.core import errors as cuda_errors
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.base import BaseContext as TargetContext
from numba.cuda.core.caching import NullCache
from numba.cuda.core.compiler import CompilerBase, StateDict
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.core.rewrites import rewrite_registry
from numba.cuda.core.ssa import reconstruct_ssa
from numba.cuda.core.typed_passes import PreLowerStripPhis, type_inference_stage
from numba.cuda.core.typeinfer import CallConstraint
from numba.cuda.cudadrv import devices, driver, nvrtc, nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDACache as NumbaCache
from numba.cuda.dispatcher import CUDADispatcher as Dispatcher
from numba.cuda.dispatcher import _Kernel as Kernel
from numba.cuda.errors import UnsupportedBytecodeError
from numba.cuda.lowering import Lower
from numba.cuda.misc.appdirs import user_cache_dir
from numba.cuda.np import numpy_support
from numba.cuda.types import Type as NumbaType
from numba.cuda.types.ext_types import Dim3 as Dim3Type
from numba.cuda.typing.context import BaseContext as TypingContext
from numba.cuda.typing.templates import builtin_registry as cuda_registry
from numba.cuda.typing.typeof import typeof
from numba.cuda.utils import INPLACE_BINOPS_TO_OPERATORS

from numba_hopper.errors import Line

__all__ = [  # the re-exported names
    "CallConstraint",
    "CodeLibrary",
    "Dim3Type",
    "Dispatcher",
    "Kernel",
    "NullCache",
    "NumbaCache",
    "NumbaType",
    "RefType",
    "TargetContext",
    "TypingContext",
    "iternext_impl",
    "numba_ir",
    "numpy_support",
    "nvvmutils",
    "typeof",
    "user_cache_dir",
]

type ComputeCapability = tuple[int, int, str]  # major, minor, and a suffix such as the "a" of sm_90a

# numba-cuda has its own copies of Numba's error classes, and raises both kinds.
TYPING_ERRORS = (numba_errors.TypingError, cuda_errors.TypingError)
COMPILE_ERRORS = (numba_errors.NumbaError, cuda_errors.NumbaError, UnsupportedBytecodeError)
INPLACE_OPERATORS = set(INPLACE_BINOPS_TO_OPERATORS.values())


# The compiler's state. Numba passes a typing template or a lowering function neither the statement nor the
# function that it is called for, but the objects that know them are always on the Python stack.

_RESOLVE_CALL_CODE, _LOWER_BLOCK_CODE = CallConstraint.resolve.__code__, Lower.lower_block.__code__
_COMPILE_KERNEL_CODE = Kernel.__init__.__wrapped__.__code__
_COMPILE_DEVICE_CODE = Dispatcher.compile_device.__code__
_STATEMENT_CODES = {
    _LOWER_BLOCK_CODE,
    _RESOLVE_CALL_CODE,
    CallConstraint.__call__.__code__,
    typeinfer.GetAttrConstraint.__call__.__code__,
    typeinfer.SetItemConstraint.__call__.__code__,
    typeinfer.StaticSetItemConstraint.__call__.__code__,
}


def iterate_frames() -> Iterator[FrameType]:
    """Yield the frames of the Python stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def find_statement_frames(stack: Iterable[FrameType]) -> list[FrameType]:
    """Return the frames of `stack` in which Numba types or lowers a statement."""
    return [frame for frame in stack if frame.f_code in _STATEMENT_CODES]


def get_statement_line(frame: FrameType) -> Line:
    """Return the source line that one of `find_statement_frames` is compiling."""
    location = frame.f_locals["self"].loc
    return Line(location.filename, location.line)


def find_compiled_functions(stack: Iterable[FrameType]) -> Iterator[FunctionType]:
    """Yield the Python function of each frame of `stack` that translates or compiles one."""
    for frame in stack:
        if frame.f_code is CUDABytecodeInterpreter.interpret.__code__:
            yield frame.f_locals["self"].func_id.func
        elif frame.f_code is CompilerBase.compile_extra.__code__:
            yield frame.f_locals["func"]
        elif frame.f_code is inline_closures.__code__:
            yield frame.f_locals["func_ir"].func_id.func


def get_typed_operation(frame: FrameType) -> tuple[Any, dict[int | str, NumbaType]] | None:
    """Return the function type or operator that a statement frame is typing, and its operands' types."""
    variables = frame.f_locals
    if "valty" in variables:
        return operator.setitem, dict(enumerate(variables[name] for name in ("targetty", "idxty", "valty")))
    if "pos_args" in variables:
        return variables["fnty"], {**dict(enumerate(variables["pos_args"])), **variables["kw_args"]}
    return None


def get_current_call() -> tuple[CallConstraint, typeinfer.TypeInferer]:
    """Return the constraint of the call expression that is being typed, and its function's type inferer."""
    variables = next(frame.f_locals for frame in iterate_frames() if frame.f_code is _RESOLVE_CALL_CODE)
    return variables["self"], variables["typeinfer"]


def is_compiling_kernel() -> bool:
    """Whether the function being compiled is the kernel itself, and not a `@cuda.jit(device=True)` one."""
    codes = (frame.f_code for frame in iterate_frames())
    innermost = next((code for code in codes if code in (_COMPILE_KERNEL_CODE, _COMPILE_DEVICE_CODE)), None)
    return innermost is _COMPILE_KERNEL_CODE


def get_compile_flags(outermost: bool = False) -> targetconfig.TargetConfig:
    """Return the flags of the innermost or `outermost` compile in progress. Each compile has a new object."""
    return targetconfig.ConfigStack()._stk._stack[0 if outermost else -1]


def has_overload(function: FunctionType) -> bool:
    """Whether `@overload` or `@register_jitable` gives a Python function its implementation."""
    return any(value is function for value, _ in (*numba_registry.globals, *cuda_registry.globals))


def get_overload_functions() -> list[tuple[object, FunctionType]]:
    """Return each `@overload` as (what it implements, the decorated function); a method counts by name."""
    registries = numba_registry, cuda_registry
    templates = (template for each in registries for template in (*each.functions, *each.attributes))
    return [
        (getattr(template, "_attr", template.key), template._overload_func)
        for template in templates
        if hasattr(template, "_overload_func")
    ]


# The compiler's passes, run one by one to inline a device function.


class TypedFunction(NamedTuple):
    """A function after type inference. `Lower` reads these fields from its function descriptor."""

    func_ir: numba_ir.FunctionIR
    typemap: Mapping[str, NumbaType]
    restype: NumbaType
    calltypes: Mapping[object, object]


def translate_bytecode(function: Callable[..., object]) -> numba_ir.FunctionIR:
    """Return a function's Numba IR."""
    identity = bytecode.FunctionIdentity.from_function(function)
    return CUDABytecodeInterpreter(identity).interpret(bytecode.ByteCode(func_id=identity))


def inline_closures(func_ir: numba_ir.FunctionIR) -> None:
    """Inline the nested functions that are called directly, and turn the others into dispatchers."""
    state = StateDict(func_ir=func_ir, return_type=None, flags=get_compile_flags())
    for pass_name in ("IRProcessing", "InlineClosureLikes", "MakeFunctionToJitFunction"):
        getattr(untyped_passes, pass_name)().run_pass(state)


def infer_types(
    context: TypingContext, func_ir: numba_ir.FunctionIR, argument_types: Sequence[NumbaType]
) -> TypedFunction:
    """Convert a function to SSA form and infer its types."""
    func_ir._definitions = ir_utils.build_definitions(func_ir.blocks)
    rewrite_registry.apply("before-inference", SimpleNamespace(func_ir=func_ir, typemap=None, calltypes=None))
    func_ir = reconstruct_ssa(func_ir)
    func_ir._definitions = ir_utils.build_definitions(func_ir.blocks)
    inferred = type_inference_stage(context, cuda_target.target_context, func_ir, argument_types, None)
    return TypedFunction(func_ir, *inferred[:3])


def get_dominators(blocks: Mapping[int, numba_ir.Block]) -> Mapping[int, set[int]]:
    """Return the labels of the blocks that dominate each block."""
    return dict(ir_utils.compute_cfg_from_blocks(blocks).dominators())


def strip_phis(func_ir: numba_ir.FunctionIR) -> numba_ir.FunctionIR:
    """Convert a typed function from SSA form to the form that `Lower` takes."""
    func_ir = PreLowerStripPhis()._strip_phi_nodes(func_ir)
    postproc.PostProcessor(func_ir).run()
    return func_ir


class InlineLower(Lower):
    """Numba's lowering, set up to emit a function's blocks into the function that is being lowered."""

    _disable_sroa_like_opt = False

    def __init__(self, function: TypedFunction, argument_values: Sequence[object]) -> None:
        caller = next(
            frame.f_locals["self"] for frame in iterate_frames() if frame.f_code is _LOWER_BLOCK_CODE
        )
        self.root = getattr(caller, "root", caller)
        self.context, self.builder, self.library = caller.context, caller.builder, caller.library
        self.function, self.module = self.builder.function, self.builder.module
        self.func_ir, self.blocks = function.func_ir, dict(sorted(function.func_ir.blocks.items()))
        self.fndesc = SimpleNamespace(
            **function._asdict(), call_conv=caller.call_conv, args=self.func_ir.arg_names
        )
        self.fnargs, self.flags = argument_values, get_compile_flags()
        self.generator_info, self.firstblk = None, min(self.blocks)
        self.varmap: dict[str, object] = {}
        self.defn_loc = self.loc = self.func_ir.loc
        self.debuginfo = debuginfo.DummyDIBuilder(self.module, self.loc.filename, self.context, False)
        self._loc_notify_registry = ()
        self._singly_assigned_vars = set(self._get_block_local_names())
        self._blk_local_varmap: dict[str, object] = {}

    def _get_block_local_names(self) -> set[str]:
        """Return the variables that need no stack slot. Numba's analysis runs once for all call sites."""
        if not hasattr(self.func_ir, "block_local_names"):
            self.init()
            self.func_ir.block_local_names = self._singly_assigned_vars
        return self.func_ir.block_local_names


# Emitting LLVM IR. The parameters are llvmlite's objects.


def get_struct_value(proxy: Any) -> Any:
    """Return the LLVM value of an array or another `cgutils` struct proxy."""
    return proxy._getvalue()


def wrap_atomic(update: Callable[..., object]) -> Callable[..., object]:
    """Make `update(context, builder, dtype, pointer, value)` the lowering of a `cuda.atomic` function."""
    return cudaimpl._atomic_dispatcher(update)


def set_argument_attributes(argument: Any, attributes: list[str]) -> None:
    """Give a function's argument attributes as literal text, which llvmlite would reject or rewrite."""
    argument.attributes._to_list = lambda argument_type: attributes


def call_before_terminator(builder: Any, hook: Callable[[Any], None]) -> None:
    """Patch one `IRBuilder` to call `hook` on each terminator instruction that it inserts from now on."""
    original = builder._set_terminator

    def set_terminator(terminator: object) -> object:
        hook(terminator)
        return original(terminator)

    builder._set_terminator = set_terminator


def set_alignment(library: CodeLibrary, variable: Any, alignment: int) -> None:
    """Change the alignment of a global variable in a library that has already been compiled to PTX."""
    variable.align = alignment
    variable._clear_string_cache()
    library._llvm_strs = None
    library._ptx_cache.clear()
    vars(library).pop("linked_ptx_cache", None)


def replace_llvm_text(library: CodeLibrary, text: str) -> None:
    """Replace the LLVM IR of a library's own module."""
    library.llvm_strs[0] = text
    library._ptx_cache.clear()
    vars(library).pop("linked_ptx_cache", None)


# Code libraries and linking.


def has_compiler() -> bool:
    """Whether NVVM is installed."""
    return bool(nvvm.is_available())


def has_target(target: ComputeCapability) -> bool:
    """Whether numba-cuda compiles for `target`. It asks NVRTC, whose version may differ from NVVM's."""
    return target[:2] in nvrtc.get_supported_ccs()


def get_module(library: CodeLibrary) -> Any:
    """Return a library's own LLVM module, or None if it is external code or was loaded from a disk cache."""
    return getattr(library, "_module", None)


def get_callee_libraries(library: CodeLibrary) -> set[CodeLibrary]:
    """Return the libraries of the `@cuda.jit(device=True)` functions that `library` calls, transitively."""
    callees = {callee for callee in library._linking_libraries if callee.modules}
    return callees.union(*map(get_callee_libraries, callees))


def get_library_target(library: CodeLibrary) -> ComputeCapability:
    """Return the target that loading `library` on the current device assembles it for."""
    return library._ensure_cc(None)


class _VerboseLinker(driver._Linker):
    """Numba's linker, with ptxas reporting resource usage. A hit in nvJitLink's cache reports nothing."""

    def _get_linker_options(self, ptx: bool) -> object:
        options = super()._get_linker_options(ptx)
        options.ptxas_options, options.no_cache, options.verbose = ["-v"], True, not self.lto
        return options


def link_library(library: CodeLibrary, target: ComputeCapability) -> str:
    """Assemble and link `library`, store the cubin where Numba loads it from, and return the ptxas log."""
    linker = _VerboseLinker(max_registers=library._max_registers, cc=target, lto=library._lto)
    library._link_all(linker, target)
    library._cubin_cache[target] = linker.complete()
    library._linkerinfo_cache[target] = linker.info_log
    return str(linker.info_log)


def get_linked_ptx(library: CodeLibrary, target: ComputeCapability) -> str:
    """Return the PTX that ptxas assembles: after link-time optimization, if that is enabled."""
    if not library._lto:
        return str(library.get_asm_str(target))
    linked = vars(library).setdefault("linked_ptx_cache", {})
    if target not in linked:
        linked[target] = library.get_lto_ptx(target).strip("\0")
    return str(linked[target])


def generate_ptx(library: CodeLibrary, target: ComputeCapability) -> str:
    """Return the PTX of a kernel without its linked files, which Numba's `inspect_asm` then also returns.

    With link-time optimization and no such file, this is the linked PTX. NVVM takes twice as long to generate
    its own, which is never assembled.
    """
    if library._lto and not (library._linking_files or library.needs_cudadevrt):
        library._ptx_cache[target] = [get_linked_ptx(library, target)]
    return str(library.get_asm_str(target))


def disassemble(library: CodeLibrary, target: ComputeCapability) -> str:
    """Return the SASS of a library, with line information."""
    return str(codegen.run_nvdisasm(library.get_cubin(target), ["--print-code", "--print-line-info"]))


def get_statement_lines(kernel: Kernel) -> Iterator[Line]:
    """Yield the line of each statement of a kernel, including those that Numba inlined into it."""
    for block in kernel._type_annotation.blocks.values():
        yield from (Line(statement.loc.filename, statement.loc.line) for statement in block.body)


# Dispatchers and disk caches.


def can_compile(kernel: Dispatcher) -> bool:
    """Whether a dispatcher compiles new signatures. One that was given explicit signatures does not."""
    return bool(kernel._can_compile)


def get_argument_types(signature: object) -> tuple[NumbaType, ...]:
    """Return the argument types of a signature in any of the forms that `Dispatcher.compile` accepts."""
    return tuple(sigutils.normalize_signature(signature)[0])


def get_cache(kernel: Dispatcher) -> NullCache | NumbaCache:
    """Return a dispatcher's disk cache."""
    return kernel._cache


def set_cache(kernel: Dispatcher, cache: NullCache) -> None:
    """Replace a dispatcher's disk cache."""
    kernel._cache = cache


def serialize_kernel(kernel: Kernel, extra: object) -> bytes | None:
    """Pickle the pair (state for `rebuild_kernel`, `extra`). Return None if the kernel cannot be stored."""
    if kernel.library._linking_files or kernel.launch_config_sensitive:
        return None
    try:
        return serialize.dumps((kernel._reduce_states(), extra))
    except (pickle.PicklingError, TypeError):
        return None


def rebuild_kernel(state: dict[str, object]) -> Kernel:
    """Return the kernel that `serialize_kernel` stored."""
    return Kernel._rebuild(**state)


# Devices and launches.


def get_current_device() -> driver.Device:
    """Return the device of the current context."""
    return devices.get_context().device


def get_compute_capability() -> tuple[int, ...]:
    """Return the compute capability that a compile on this thread targets."""
    return tuple(dispatcher.get_current_device().compute_capability)


def _launch_by_value(stream: Any, config: Any, kernel: Any, *args: Any) -> None:
    """Replace `cuda.core.launch`, which cannot pass a ctypes array, such as an encoded tensor map."""
    values = [
        ctypes.c_ssize_t(arg) if isinstance(arg, int) or not hasattr(arg, "_b_base_") else arg for arg in args
    ]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    arguments = (
        *(int(kernel.handle), *config.grid, *config.block),
        *(config.shmem_size, int(stream.handle), ctypes.addressof(pointers)),
    )
    if config.is_cooperative:
        driver.driver.cuLaunchCooperativeKernel(*arguments)
    else:
        driver.driver.cuLaunchKernel(*arguments, 0)


class ByValueKernel(Kernel):
    """A kernel whose launch passes the arguments of type `by_value_type` as raw bytes.

    Such an argument has a method `prepare_parameter(kernel, parameter_index, stream_handle, after_launch)`
    that returns a ctypes array, and may append callbacks to `after_launch`.
    """

    by_value_type: type[NumbaType]

    launch_unchecked = FunctionType(Kernel.launch.__code__, {**vars(dispatcher), "launch": _launch_by_value})

    def _prepare_args(
        self, numba_type: NumbaType, value: Any, stream: Any, after_launch: list[object], packed: list[object]
    ) -> None:
        if isinstance(numba_type, self.by_value_type):
            packed.append(value.prepare_parameter(self, len(packed), int(stream.handle), after_launch))
        else:
            super()._prepare_args(numba_type, value, stream, after_launch, packed)

    def get_handle(self) -> Any:
        """Return the `CUkernel`, loading it on the current device if necessary."""
        return self.library.get_cufunc().handle

    def set_attribute(self, attribute: object, value: int, device_index: int) -> None:
        """Set a `CUfunction_attribute` of the kernel on one device."""
        driver.driver.cuKernelSetAttribute(attribute, value, self.get_handle(), device_index)


# Patches of numba-cuda. Each calls the original, and leaves kernels that do not use this library unchanged.


def call_before_load(hook: Callable[[Kernel], None]) -> None:
    """Patch `Kernel.bind` to call `hook` before a kernel's module is loaded."""
    original = Kernel.bind

    @functools.wraps(original)
    def bind(self: Kernel) -> None:
        hook(self)
        original(self)

    Kernel.bind = bind


def call_before_kernel_compile(hook: Callable[[Dispatcher], None]) -> None:
    """Patch `Dispatcher.compile` to call `hook` before it consults the disk cache."""
    original = Dispatcher.compile

    @functools.wraps(original)
    def compile_kernel(self: Dispatcher, sig: object) -> Kernel:
        hook(self)
        return original(self, sig)

    Dispatcher.compile = compile_kernel


def call_before_device_function_compile(hook: Callable[[Dispatcher, tuple[NumbaType, ...]], None]) -> None:
    """Patch `Dispatcher.compile_device` to call `hook` before it compiles a new overload."""
    original = Dispatcher.compile_device

    @functools.wraps(original)
    def compile_device(self: Dispatcher, args: tuple[NumbaType, ...], return_type: object = None) -> object:
        if args not in self.overloads:
            hook(self, args)
        return original(self, args, return_type)

    Dispatcher.compile_device = compile_device


def override_casts(emit: Callable[..., object]) -> None:
    """Patch `TargetContext.cast` to try `emit`, which has its parameters and returns None to decline."""
    original = TargetContext.cast

    @functools.wraps(original)
    def cast(self: TargetContext, builder: object, val: object, fromty: NumbaType, toty: NumbaType) -> object:
        converted = emit(self, builder, val, fromty, toty)
        return original(self, builder, val, fromty, toty) if converted is None else converted

    TargetContext.cast = cast


def defer_ptx_generation(predicate: Callable[[CodeLibrary], bool]) -> None:
    """Patch `Kernel.__init__` to generate no PTX for a library that satisfies `predicate`.

    It searches that PTX only for the names of its runtime's functions, so LLVM IR without them needs none.
    """
    original = CodeLibrary.get_asm_str

    @functools.wraps(original)
    def get_asm_str(self: CodeLibrary, cc: ComputeCapability | None = None) -> str:
        if sys._getframe(1).f_code is _COMPILE_KERNEL_CODE and predicate(self):
            names = (*dispatcher.reshape_funcs, *Kernel.NRT_functions)
            if not any(name in text for name in names for text in self.llvm_strs):
                return ""
        return str(original(self, cc))

    CodeLibrary.get_asm_str = get_asm_str


@contextlib.contextmanager
def memoize_lookups() -> Iterator[None]:
    """Patch the pure lookups that Numba repeats for every statement to reuse their results, in this context.

    The caller holds the compiler lock, so no other compile sees the patches.
    """
    if hasattr(base._has_loc, "cache_info"):  # an enclosing context has made the patches
        yield
        return
    flags = get_compile_flags()

    def memoize(owner: object, name: str, is_pure: Callable[..., object]) -> tuple[object, str, object]:
        original, results = getattr(owner, name), {}

        def look_up(*args: Any) -> object:
            if not is_pure(*args):
                return original(*args)
            # Numba interns its types. An entry keeps the objects alive whose ids are its key.
            parts = [
                part
                for arg in args
                if type(arg) is not dict
                for part in (arg if type(arg) in (tuple, list) else (arg,))
            ]
            if (key := tuple(map(id, parts))) not in results:
                results[key] = original(*args), parts
            return results[key][0]

        return owner, name, look_up

    patches = [
        memoize(
            types.Function,
            "get_call_type",
            lambda self, context, args, kws: (
                not kws and type(self.typing_key) is BuiltinFunctionType and get_compile_flags() is flags
            ),
        ),
        memoize(TypingContext, "resolve_getattr", lambda self, owner, name: name == "__call__"),
        memoize(lowering, "_lit_or_omitted", lambda value: value is numba_ir.UNDEFINED),
        (base, "_has_loc", functools.cache(base._has_loc)),
        (TargetContext, "get_abi_sizeof", functools.cache(TargetContext.get_abi_sizeof)),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
    try:
        for patch in patches:
            setattr(*patch)
        yield
    finally:
        for patch in originals:
            setattr(*patch)


def exclude_from_numba_cache(kernel_class: type) -> None:
    """Patch Numba's disk cache not to store instances of `kernel_class`, which it would load as plain."""
    original = dispatcher.CUDACacheImpl.check_cachable
    dispatcher.CUDACacheImpl.check_cachable = lambda self, kernel: (
        not isinstance(kernel, kernel_class) and original(self, kernel)
    )


@contextlib.contextmanager
def override_target(target: ComputeCapability) -> Iterator[None]:
    """Make compiles on this thread target `target` instead of the current device, which need not exist."""
    thread = threading.current_thread()

    def get_device() -> object:
        is_overridden = threading.current_thread() is thread
        return SimpleNamespace(compute_capability=target[:2]) if is_overridden else original_get_device()

    def ensure_cc(library: CodeLibrary, given: ComputeCapability | None) -> object:
        return original_ensure_cc(
            library, given or (target if threading.current_thread() is thread else None)
        )

    with global_compiler_lock:
        original_get_device, original_ensure_cc = dispatcher.get_current_device, CodeLibrary._ensure_cc
        dispatcher.get_current_device, CodeLibrary._ensure_cc = get_device, ensure_cc
        try:
            yield
        finally:
            dispatcher.get_current_device, CodeLibrary._ensure_cc = original_get_device, original_ensure_cc
