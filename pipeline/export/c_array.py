"""A TFLite file as a C header, for firmware that has no file system."""

from itertools import batched

from pipeline.architecture.memory import ALIGNMENT
from pipeline.export.tflite import list_operators
from pipeline.storage.model import ModelMetadata

BYTES_PER_LINE = 16


def _format_string(text: str) -> str:
    """Return a C literal of `text` in UTF-8. An octal escape ends after three digits, and a hex escape does not."""
    encoded = text.encode(errors="backslashreplace")
    characters = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in encoded)
    return f'"{"".join(characters)}"'


def _get_resolver_method(operator: str) -> str:
    """Return the method of `MicroMutableOpResolver` that registers `operator`: AddConv2D for CONV_2D."""
    return f"Add{operator.title().replace('_', '').replace('Padv2', 'PadV2')}"


def format_c_header(content: bytes, metadata: ModelMetadata, arena_bytes: int) -> str:
    height, width, channels = metadata.architecture.image
    operators = list_operators(content)
    registrations = " \\\n".join(f"  (resolver).{_get_resolver_method(operator)}();" for operator in operators)
    names = "\n".join(f"  {_format_string(name)}," for name in metadata.classes)
    rows = "\n".join(f"  {' '.join(f'0x{byte:02x},' for byte in row)}" for row in batched(content, BYTES_PER_LINE))
    return f"""\
// A TFLite model from eblock-nas. Its input is uint8 pixels, 1 x height x width x channels.
#pragma once
#include <stdalign.h>

#define MODEL_HEIGHT {height}
#define MODEL_WIDTH {width}
#define MODEL_CHANNELS {channels}
#define MODEL_CLASS_COUNT {len(metadata.classes)}
#define MODEL_ARENA_BYTES {arena_bytes}
#define MODEL_OPERATOR_COUNT {len(operators)}
#define MODEL_ADD_OPERATORS(resolver) do {{ \\
{registrations} \\
}} while (0)

static const char *const model_classes[MODEL_CLASS_COUNT] = {{
{names}
}};

alignas({ALIGNMENT}) static const unsigned char model_data[{len(content)}] = {{
{rows}
}};
"""
