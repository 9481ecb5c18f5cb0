"""Writes an E5 file as others describe it, with Google's FlatBuffers builder. No real one is at hand."""

import flatbuffers

BUILD_INFO = {"input-file-path": "/tmp/modèle/model.mil", "espressoc-version": "3510.2.1"}
SYMBOLS = ["main", "main__Op0_Cast", "main__Op1_AneInference", "main__Op1_AneInference__arg_frame", "image"]


def table(builder, offsets, number=None):
    builder.StartObject(len(offsets) + 1)
    for slot, offset in enumerate(offsets):
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    builder.PrependUint32Slot(len(offsets), number or 0, 0)
    return builder.EndObject()


def vector(builder, offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def finish(builder, fields):
    builder.Finish(table(builder, fields))
    return bytes(builder.Output())


def e5():
    inner = flatbuffers.Builder()
    pairs = [table(inner, [inner.CreateString(text) for text in pair]) for pair in BUILD_INFO.items()]
    build_info = finish(inner, [vector(inner, pairs)])
    builder = flatbuffers.Builder()
    sections = vector(builder, [table(builder, [builder.CreateString("__build_info__")], 7)])
    symbols = vector(builder, [builder.CreateString(symbol) for symbol in SYMBOLS])
    contents = vector(builder, [table(builder, [builder.CreateByteVector(build_info)])])
    return finish(builder, [table(builder, [], 0x6021), sections, symbols, contents])
