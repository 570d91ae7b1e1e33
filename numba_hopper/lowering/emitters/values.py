"""LLVM values with their Numba types, the conversions between them, and the types' data models."""

from collections.abc import Mapping
from typing import NamedTuple

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.datamodel import models
from numba.cuda.datamodel.manager import DataModelManager
from numba.cuda.extending import register_model

from numba_hopper.isa.arguments import Space
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TargetContext,
)
from numba_hopper.lowering.types import (
    Float8Type,
    NotConstant,
    PointerType,
    StateSpaceArray,
    StaticType,
    TensorMapType,
    get_constant,
    make_constant_type,
    normalize_constant,
)

type LlvmValue = ir.Value
type LlvmType = ir.Type

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
SHARED, GLOBAL = 3, 1  # NVVM's address spaces


class TypedValue(NamedTuple):
    """An LLVM value and its Numba type."""

    type: NumbaType
    value: LlvmValue


type Values = Mapping[str, TypedValue]  # the arguments of a call, by parameter name


class Emitter(NamedTuple):
    """Numba's target context, and the IR builder at the current insertion point."""

    context: TargetContext
    builder: ir.IRBuilder

    def emit_type_constant(self, numba_type: NumbaType) -> TypedValue:
        """Emit the constant that `numba_type` carries."""
        if isinstance(numba_type, types.BaseTuple):
            return self.pack([self.emit_type_constant(item) for item in numba_type], numba_type)
        if isinstance(numba_type, types.IntegerLiteral | types.BooleanLiteral):
            return TypedValue(
                numba_type, self.context.get_constant(numba_type.literal_type, numba_type.literal_value)
            )
        return TypedValue(numba_type, self.context.get_constant_null(numba_type))

    def emit_constant(self, value: object) -> TypedValue:
        """Emit a Python constant."""
        value = normalize_constant(value)
        if type(value) is tuple:
            return self.pack([self.emit_constant(item) for item in value])
        numba_type = make_constant_type(value)
        return (
            TypedValue(numba_type, self.context.get_constant(numba_type, value))
            if type(value) is float
            else self.emit_type_constant(numba_type)
        )

    def pack(self, items: list[TypedValue], numba_type: NumbaType | None = None) -> TypedValue:
        """Build a tuple of `items`."""
        numba_type = numba_type or types.Tuple([item.type for item in items])
        return TypedValue(
            numba_type, self.context.make_tuple(self.builder, numba_type, [item.value for item in items])
        )

    def unpack(self, packed: TypedValue) -> list[TypedValue]:
        """Return the elements of a tuple, or any other value as a list of one."""
        if not isinstance(packed.type, types.BaseTuple):
            return [packed]
        values = cgutils.unpack_tuple(self.builder, packed.value, len(packed.type))
        return [TypedValue(*pair) for pair in zip(packed.type, values, strict=True)]

    def cast(self, value: TypedValue, to: NumbaType) -> LlvmValue:
        """Convert `value` with Numba's implicit cast."""
        return self.context.cast(self.builder, value.value, value.type, to)

    def refine_value(self, value: TypedValue, to: NumbaType) -> TypedValue:
        """Convert `value` to the type that `ConstantFolder.refine` gave it."""
        try:
            get_constant(to)
            return self.emit_type_constant(to)
        except NotConstant:
            pass
        if isinstance(to, types.BaseAnonymousTuple) and to != value.type:
            return self.pack(
                [self.refine_value(*pair) for pair in zip(self.unpack(value), to, strict=True)], to
            )
        return TypedValue(to, value.value if isinstance(to, StateSpaceArray) else self.cast(value, to))

    def emit_asm(
        self,
        returns: LlvmType,
        text: str,
        constraints: list[str],
        inputs: list[LlvmValue],
        pure: bool = False,
    ) -> LlvmValue:
        """Emit inline PTX. Unless `pure`, it is convergent and ordered with memory accesses."""
        signature = ir.FunctionType(returns, [value.type for value in inputs])
        clobbers = [] if pure else ["~{memory}"]
        code = ir.InlineAsm(signature, text, ",".join(constraints + clobbers), side_effect=not pure)
        if not pure:
            self.builder.function.attributes.add("convergent")
        return self.builder.call(code, inputs, attrs=("readnone", "nounwind") if pure else ("convergent",))

    def add_global(self, llvm_type: LlvmType, prefix: str, space: int = 0) -> LlvmValue:
        """Add a global variable. NVVM rejects the names that llvmlite would make unique with a dot."""
        module = self.builder.module
        return cgutils.add_global_variable(module, llvm_type, f"{prefix}_{len(module.globals)}", space)

    def get_pointer(self, address: TypedValue) -> TypedValue:
        """Return the address of an array, a tensor map or a pointer, as a pointer."""
        if isinstance(address.type, PointerType):
            return address
        if isinstance(address.type, TensorMapType):
            return TypedValue(
                PointerType(types.uint8, "generic"), self.builder.bitcast(address.value, I8.as_pointer())
            )
        data = self.context.make_array(address.type)(self.context, self.builder, address.value).data
        return self.convert_space(
            TypedValue(PointerType(address.type.dtype, "generic"), data),
            getattr(address.type, "space", "generic"),
        )

    def convert_space(self, pointer: TypedValue, space: Space) -> TypedValue:
        """Convert a pointer to the state space `space`."""
        builder, source, value = self.builder, pointer.type, pointer.value
        target = PointerType(source.dtype, space)
        if source.is_32_bit and not target.is_32_bit:
            if source.space == "remote":
                wide = self.emit_asm(
                    I64,
                    "cvta.shared::cluster.u64 $0, $1;",
                    ["=l", "l"],
                    [builder.zext(value, I64)],
                    pure=True,
                )
                return TypedValue(target, builder.inttoptr(wide, self.context.get_value_type(target)))
            value = builder.addrspacecast(self.to_llvm_pointer(pointer), self.context.get_value_type(target))
        elif target.is_32_bit and not source.is_32_bit:
            if space == "remote":
                wide = self.emit_asm(
                    I64,
                    "cvta.to.shared::cluster.u64 $0, $1;",
                    ["=l", "l"],
                    [builder.ptrtoint(value, I64)],
                    pure=True,
                )
            else:
                wide = builder.ptrtoint(
                    builder.addrspacecast(value, value.type.pointee.as_pointer(SHARED)), I64
                )
            value = builder.trunc(wide, I32)
        return TypedValue(target, value)

    def to_llvm_pointer(self, pointer: TypedValue) -> LlvmValue:
        """Return an LLVM pointer for loads and stores. `pointer` must not be remote."""
        if not pointer.type.is_32_bit:
            return pointer.value
        element = self.context.get_data_type(pointer.type.dtype)
        return self.builder.inttoptr(self.builder.zext(pointer.value, I64), element.as_pointer(SHARED))

    def get_address(self, pointer: TypedValue) -> LlvmValue:
        """Return the integer address operand that PTX takes for a pointer in its state space."""
        value = pointer.value
        if pointer.type.is_32_bit:
            return value
        if pointer.type.space == "global":
            value = self.builder.addrspacecast(value, value.type.pointee.as_pointer(GLOBAL))
        return self.builder.ptrtoint(value, I64)


register_model(StaticType)(models.OpaqueModel)
register_model(StateSpaceArray)(models.ArrayModel)


@register_model(Float8Type)
class _Float8Model(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: Float8Type) -> None:
        super().__init__(manager, numba_type, I8)


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, pointer: PointerType) -> None:
        element = manager.lookup(pointer.dtype).get_data_type()
        super().__init__(manager, pointer, I32 if pointer.is_32_bit else element.as_pointer())
