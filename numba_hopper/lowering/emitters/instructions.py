"""Lowering an instruction: its `Form` becomes inline PTX."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic, lower_cast
from numba.cuda.typing.templates import Signature

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa import scalars
from numba_hopper.isa.declarations import Instruction
from numba_hopper.isa.forms import HOLE, Form, Operand
from numba_hopper.isa.scalars import DType
from numba_hopper.lang.references import get_package
from numba_hopper.lowering import kernel_metadata
from numba_hopper.lowering.calls import Call, Plan, register_planner
from numba_hopper.lowering.emitters import watchdog
from numba_hopper.lowering.emitters.values import (
    I1,
    I16,
    I32,
    Emitter,
    LlvmType,
    LlvmValue,
    TypedValue,
    Values,
)
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TargetContext,
    TypingContext,
)
from numba_hopper.lowering.source_location import find_user_line
from numba_hopper.lowering.types import (
    Float8Type,
    PointerType,
    StaticType,
    describe_type,
    to_numba_type,
    to_numpy_dtype,
)
from numba_hopper.ptx.convert import NARROW_FLOATS
from numba_hopper.ptx.inline import HOST_ONLY_MESSAGE, InlinePtx


@intrinsic
def inline_ptx(
    typing_context: TypingContext, form: StaticType, operands: NumbaType
) -> tuple[Signature, object]:
    """The intrinsic behind every instruction. `operands` has a value for each of the form's inputs."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[LlvmValue]
    ) -> LlvmValue:
        emitter = Emitter(context, builder)
        given = dict(zip(form.value.inputs, emitter.unpack(TypedValue(operands, args[1])), strict=True))
        return _emit_form(emitter, form.value, given)

    return get_result_type(form.value)(form, operands), codegen


@register_planner(Instruction)
@register_planner(InlinePtx)
def _plan(call: Call) -> Plan:
    instruction = call.callee
    if type(instruction) is Instruction and get_package(instruction.function) != "numba_hopper":
        # `bind` memoizes its forms, but the body of a user's instruction may read a global that has changed.
        instruction = Instruction(instruction.function, instruction.isa, instruction.targets)
    form = instruction.bind({name: describe_type(numba_type) for name, numba_type in call.types.items()})
    return Plan(get_result_type(form), lambda emitter, values: _emit(emitter, instruction, form, values))


@register_planner(ptx.asm)
def _reject_asm(call: Call) -> Plan:
    raise Invalid(HOST_ONLY_MESSAGE)


def emit_instruction(emitter: Emitter, instruction: Any, **given: object) -> TypedValue:
    """Emit a call of `instruction` from another emitter. Arguments are `TypedValue`s or constants."""
    bound = instruction.signature.bind(**given)
    bound.apply_defaults()
    values = {
        name: value if isinstance(value, TypedValue) else emitter.emit_constant(value)
        for name, value in bound.arguments.items()
    }
    form = instruction.bind({name: describe_type(value.type) for name, value in values.items()})
    return TypedValue(get_result_type(form), _emit(emitter, instruction, form, values))


def _emit(emitter: Emitter, instruction: Instruction, form: Form, values: Values) -> LlvmValue:
    if not form.text:
        return None
    kernel_metadata.record_instruction(emitter.builder.module, instruction.title, form, find_user_line)
    operands = emitter.pack([values[name] for name in form.inputs])
    typing_context = emitter.context.typing_context
    function = typing_context.resolve_value_type(inline_ptx)
    signature = function.get_call_type(typing_context, (StaticType(form), operands.type), {})
    return emitter.context.get_function(function, signature)(
        emitter.builder, (emitter.context.get_dummy_value(), operands.value)
    )


def get_operand_type(operand: Operand) -> NumbaType:
    """Return the Numba type of a result operand."""
    element = to_numba_type(operand.dtype)
    return types.UniTuple(element, operand.count) if operand.count else element


def get_result_type(form: Form) -> NumbaType:
    """Return the Numba type of a form's result."""
    if form.returns is None or form.retry:
        return types.none
    if isinstance(form.returns, tuple):
        return types.Tuple([get_operand_type(operand) for operand in form.returns])
    return get_operand_type(form.returns)


def convert_number(emitter: Emitter, value: TypedValue, dtype: DType) -> LlvmValue:
    """Convert a scalar to `dtype` as an array assignment would.

    Numba's own bf16 conversions link C++, which is slow to compile and prevents caching.
    """
    source = to_numpy_dtype(types.unliteral(value.type))
    if source != dtype and source in NARROW_FLOATS:
        value = emit_instruction(emitter, ptx.cvt, value=value, dtype=scalars.f32)
    if source != dtype and dtype in NARROW_FLOATS:
        float32_value = TypedValue(types.float32, emitter.cast(value, types.float32))
        return emit_instruction(emitter, ptx.cvt, value=float32_value, dtype=dtype).value
    return emitter.cast(value, to_numba_type(dtype))


@lower_cast(Float8Type, types.Number)
@lower_cast(types.Number, Float8Type)
def _cast_fp8(
    context: TargetContext, builder: ir.IRBuilder, source: NumbaType, target: NumbaType, value: LlvmValue
) -> LlvmValue:
    return convert_number(Emitter(context, builder), TypedValue(source, value), to_numpy_dtype(target))


def repack_bits(emitter: Emitter, values: list[LlvmValue], dtype: DType) -> list[LlvmValue]:
    """Reinterpret the bits of `values` as elements of `dtype`, in little-endian order."""
    builder, target = emitter.builder, emitter.context.get_value_type(to_numba_type(dtype))
    source_bits, target_bits = _get_bit_width(values[0].type), _get_bit_width(target)
    if source_bits == target_bits:
        return [builder.bitcast(value, target) for value in values]
    integers, word = (
        [builder.bitcast(value, ir.IntType(source_bits)) for value in values],
        ir.IntType(target_bits),
    )
    if source_bits > target_bits:
        words = [
            builder.trunc(builder.lshr(value, value.type(shift)), word)
            for value in integers
            for shift in range(0, source_bits, target_bits)
        ]
    else:
        words = []
        for start in range(0, len(integers), target_bits // source_bits):
            words.append(word(0))
            for i, value in enumerate(integers[start : start + target_bits // source_bits]):
                words[-1] = builder.or_(
                    words[-1], builder.shl(builder.zext(value, word), word(i * source_bits))
                )
    return [builder.bitcast(value, target) for value in words]


def _get_bit_width(llvm_type: LlvmType) -> int:
    return {"float": 32, "double": 64}.get(str(llvm_type)) or int(llvm_type.width)


def get_register_class(llvm_type: LlvmType) -> tuple[LlvmType, str]:
    """Return the LLVM type and asm constraint of the register that holds a value of `llvm_type`."""
    constraints = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
    register = {"i1": I32, "i8": I16}.get(str(llvm_type), llvm_type)
    return register, constraints[str(register)]


def _get_element_pointers(emitter: Emitter, operand: Operand, array: TypedValue) -> list[LlvmValue]:
    first = emitter.get_pointer(array).value
    return [emitter.builder.gep(first, [I32(i)]) for i in range(operand.count or 1)]


def _load_inputs(emitter: Emitter, operand: Operand, value: TypedValue) -> list[LlvmValue]:
    if operand.role == "address":
        return [emitter.get_address(emitter.convert_space(emitter.get_pointer(value), operand.space))]
    if isinstance(value.type, types.Array | PointerType):
        pointers = _get_element_pointers(emitter, operand, value)
        items = [TypedValue(value.type.dtype, emitter.builder.load(pointer)) for pointer in pointers]
    else:
        items = emitter.unpack(value)
    return repack_bits(
        emitter, [convert_number(emitter, item, operand.dtype) for item in items], operand.register_dtype
    )


def _emit_form(emitter: Emitter, form: Form, given: Values) -> LlvmValue:
    if form.retry and watchdog.is_enabled():
        return watchdog.emit_guarded_wait(
            emitter, form, given, lambda: _emit_asm(emitter, form, given, loop=False)
        )
    return _emit_asm(emitter, form, given, loop=form.retry)


def _emit_asm(emitter: Emitter, form: Form, given: Values, loop: bool) -> LlvmValue:
    builder = emitter.builder
    text = form.statements
    used = {name for name, _ in HOLE.findall(text)}
    inputs = [operand for name, operand in form.inputs.items() if name in used]
    results = [] if loop else list(form.results)
    outputs = results + [operand for operand in inputs if operand.role in ("write", "update")]

    operand_indices: dict[tuple[str, int], int] = {}
    constraints: list[str] = []
    output_types, values = [], []
    for operand in outputs:
        register, constraint = get_register_class(
            emitter.context.get_value_type(to_numba_type(operand.register_dtype))
        )
        for i in range(operand.width):
            operand_indices[operand.name, i] = len(constraints)
            constraints.append(("=&" if form.before or form.after else "=") + constraint)
            output_types.append(register)
    for operand in inputs:
        if operand.role == "write":
            continue
        for i, value in enumerate(_load_inputs(emitter, operand, given[operand.name])):
            register, constraint = get_register_class(value.type)
            operand_index = operand_indices.setdefault((operand.name, i), len(constraints))
            constraints.append(str(operand_index) if operand.role == "update" else constraint)
            values.append(value if register == value.type else builder.zext(value, register))

    returns = (
        ir.LiteralStructType(output_types)
        if len(output_types) > 1
        else next(iter(output_types), ir.VoidType())
    )
    packed = emitter.emit_asm(
        returns, _format_template(form, text, operand_indices, loop), constraints, values, form.pure
    )
    registers = iter(
        [builder.extract_value(packed, i) for i in range(len(output_types))]
        if len(output_types) > 1
        else [packed]
    )
    produced = [
        _store_output(emitter, operand, [next(registers) for _ in range(operand.width)], given)
        for operand in outputs
    ]
    if not results:
        return emitter.context.get_dummy_value()
    return (
        emitter.pack(produced[: len(results)]).value if isinstance(form.returns, tuple) else produced[0].value
    )


def _store_output(
    emitter: Emitter, operand: Operand, registers: list[LlvmValue], given: Values
) -> TypedValue:
    builder, register_type = (
        emitter.builder,
        emitter.context.get_value_type(to_numba_type(operand.register_dtype)),
    )
    if register_type == I1:
        registers = [builder.icmp_unsigned("!=", value, I32(0)) for value in registers]
    elif register_type != registers[0].type:
        registers = [builder.trunc(value, register_type) for value in registers]
    elements = [
        TypedValue(to_numba_type(operand.dtype), value)
        for value in repack_bits(emitter, registers, operand.dtype)
    ]
    if operand.role != "value":
        for pointer, element in zip(
            _get_element_pointers(emitter, operand, given[operand.name]), elements, strict=True
        ):
            builder.store(element.value, pointer)
    return emitter.pack(elements) if operand.count else elements[0]


def _format_template(form: Form, text: str, operand_indices: dict[tuple[str, int], int], loop: bool) -> str:
    """Return the LLVM asm template of `form`. LLVM has no predicate operands, so integers carry them."""
    predicates = {
        operand.name
        for operand in (*form.inputs.values(), *form.results)
        if operand.dtype == scalars.pred and operand.role == "value"
    }
    head = tail = ""
    for name in sorted(predicates & {name for name, _ in HOLE.findall(text)}):
        head += f".reg .pred p_{name};"
        if name in form.inputs:
            head += f"setp.ne.b32 p_{name}, ${operand_indices[name, 0]}, 0;"
        elif loop:
            head, tail = head + "RETRY:", f"@!p_{name} bra RETRY;"
        else:
            tail += f"selp.u32 ${operand_indices[name, 0]}, 1, 0, p_{name};"
    pieces = HOLE.split(text)
    body = _escape_template(pieces[0])
    for name, index, literal in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        body += (
            f"p_{name}" if name in predicates else f"${{{operand_indices[name, int(index)]}}}"
        ) + _escape_template(literal)
    return f"{{{head}{body}{tail}}}" if head or form.before or form.after else body


def _escape_template(text: str) -> str:
    """Escape `text` for an LLVM string that is an asm template."""
    data = text.replace("$", "$$").encode()
    return "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data)
