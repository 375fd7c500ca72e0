"""Decodes the JSON of a Kineto trace into typed records, skipping all that is not needed."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from dlprof_jupyter.base.errors import BadContent

# Kineto prints C's spelling of numbers that JSON lacks, and some releases leave a comma dangling.
_NOT_JSON = re.compile(rb'("(?:[^"\\]++|\\.)*+")|(-?(?:inf(?:inity)?|nan))\b|,(?=\s*+[\]}])', re.I)
# Kineto escapes no quotes, so only what follows one shows that it ends a string. An event's name
# is followed by known keys, and any other value by some key or by the end of its object. In
# metadata, an escaped quote has become /".
_STRAY_QUOTES = [
    re.compile(
        rb'(%s")(?!(?:[^"\\]++|\\.)*+%s)((?:(?!%s).){0,32768}?)(?=%s)' % (key, end, never, end)
    )
    for key, never, end in (
        (rb'"X",\s*+"cat": ?"\w*+",\s*+"name": ?', rb'"ph":', rb'",\s*+"(?:pid|tid|ts|dur|args)":'),
        (rb'\w": ?', rb'(?<!/)":', rb'(?:"\s*+,\s*+(?:"[^"\n]*+":|\})|"\s++\}|(?<!/)"\})'),
    )
]
_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)


class Arguments(Struct, gc=False):
    dims: Raw = field(default=Raw(), name="Input Dims")
    dims_of_2020: Raw = field(default=Raw(), name="Input dims")
    types: Raw = field(default=Raw(), name="Input type")
    strides: Raw = field(default=Raw(), name="Input Strides")
    values: Raw = field(default=Raw(), name="Concrete Inputs")
    sequence: int | None = field(default=None, name="Sequence number")
    external_id: int | str | None = field(default=None, name="External id")
    external_id_of_2020: int | str | None = field(default=None, name="external id")
    correlation: int | str | None = None
    awaited_stream: Any = field(default=None, name="wait_on_stream")
    awaited_record: Any = field(default=None, name="wait_on_cuda_event_record_corr_id")
    message_elements: int | None = field(default=None, name="In msg nelems")
    dtype: Any = None
    device: Raw = Raw()
    stream: Raw = Raw()
    size: int | None = field(default=None, name="Bytes")
    address: int | None = field(default=None, name="Addr")
    device_type: int | None = field(default=None, name="Device Type")
    device_id: int | None = field(default=None, name="Device Id")


class Record(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: int | float | None = None
    dur: int | float | None = None
    args: Arguments | None = None


class Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None


class Device(Struct):
    name: str | None = None


class Trace(Struct, rename="camel"):
    trace_events: list[Record]
    distributed_info: Distributed | None = None
    device_properties: list[Device] | None = None
    base_time_nanoseconds: int | float | None = None


_DECODER = msgspec.json.Decoder(Trace | list[Record], strict=False)


def decode(content: bytes | bytearray) -> Trace:
    try:
        try:
            document = _DECODER.decode(content)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if "truncated" in str(error):
                raise
            document = _DECODER.decode(_repaired(content))
    except RecursionError as error:
        raise BadContent("its JSON is nested deeper than any trace is") from error
    except msgspec.ValidationError as error:
        raise BadContent(f"it is JSON, but not a Kineto trace ({error})") from error
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise BadContent("it is a trace that was cut short") from error
        raise BadContent(f"it is a damaged trace ({error})") from error
    return document if isinstance(document, Trace) else Trace(document)


def _repaired(content: bytes | bytearray) -> bytes:
    text = content.decode(errors="replace").encode()
    for pattern in _STRAY_QUOTES:
        text = pattern.sub(lambda match: match[1] + re.sub(rb'(?<!\\)"', rb'\\"', match[2]), text)
    text = text.translate(_CONTROL_TO_SPACE)
    return _NOT_JSON.sub(lambda match: match[1] or (b"null" if match[2] else b""), text)
