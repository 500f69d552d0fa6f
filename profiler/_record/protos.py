"""The few fields of XLA's protocol buffers that we read. jaxlib has no classes for them."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field's name, its number in XLA's `hlo.proto` or `xla_data.proto`, and its type. A star repeats.
_MESSAGES = {
    "GpuExecutable": "configured 1 ConfiguredModule, assignment 2 Assignment",
    "ConfiguredModule": "module 1 Module",
    "ExecutableAndOptions": "executable 1 bytes",
    "Module": "name 1 string, computations 3 *Computation, entry 6 int, schedule 7 Schedule, "
    "aliasing 8 Aliasing, frames 17 FrameIndex",
    "Computation": "instructions 2 *Instruction, id 5 int, root 6 int",
    "Instruction": "opcode 2 string, shape 3 Shape, metadata 7 Metadata, parameter 9 int, "
    "element 13 int, id 35 int, operands 36 *int, called 38 *int",
    "Shape": "type 2 int, dimensions 3 *int, elements 4 *Shape",
    "Metadata": "name 2 string, frame 15 int",
    "Schedule": "sequences 1 *KeyedSequence",
    "KeyedSequence": "computation 1 int, sequence 2 Sequence",
    "Sequence": "instructions 1 *int",
    "Aliasing": "entries 1 *Donation",
    "Donation": "result 1 *int, parameter 2 int",
    "FrameIndex": "files 1 *string, functions 2 *string, places 3 *Place, frames 4 *Frame",
    "Place": "file 1 int, function 2 int, line 3 int",
    "Frame": "place 1 int, parent 2 int",
    "Assignment": "buffers 1 *Buffer, allocations 3 *Allocation",
    "Buffer": "id 1 int, location 3 Location",
    "Location": "index 3 *int, instruction 4 int",
    "Allocation": "size 2 int, is_thread_local 3 int, is_parameter 5 int, is_result 7 int, "
    "memory_space 8 int, assigned 9 *Assigned, is_constant 12 int",
    "Assigned": "buffer 1 int, offset 2 int, size 3 int",
}

# XLA's `PrimitiveType`, in the order of its numbers.
_TYPES = (
    "invalid bool s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128 "
    "f8e5m2 f8e4m3fn s4 u4 f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1 "
    "f4e2m1fn f8e8m0fnu"
)
_TYPE_NAMES = dict(enumerate(_TYPES.replace(" s", " i").split()))


def _build() -> descriptor_pool.DescriptorPool:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"int": field.TYPE_INT64, "string": field.TYPE_STRING, "bytes": field.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, number, spelling in map(str.split, fields.split(",")):
            kind = spelling.lstrip("*")
            described.field.add(
                name=name,
                number=int(number),
                label=field.LABEL_OPTIONAL if kind == spelling else field.LABEL_REPEATED,
                type=scalars.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in scalars else kind,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_pool = _build()


def parse(message: str, data: bytes) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(message)).FromString(data)


def shape_text(shape: Any) -> str:
    """As JAX prints it, such as `f32[8,128]`."""
    name = _TYPE_NAMES.get(shape.type, "?")
    return name if shape.elements else f"{name}[{','.join(map(str, shape.dimensions))}]"
