"""Stream a recording in real time to stdout, an MQTT broker or OPC UA clients."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime, timezone
from typing import Any
from urllib.parse import urlsplit

from msgspec import structs

from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.dates import StartTime, format_timestamp, get_timezone, is_now, resolve_start
from tsdiff_runtime.draws import resolve_seed
from tsdiff_runtime.errors import TsdiffError, require_extra
from tsdiff_runtime.feeds.base import Feed
from tsdiff_runtime.feeds.chunks import RowChunk, Timebase, split_into_chunks
from tsdiff_runtime.feeds.pacing import Pacer
from tsdiff_runtime.feeds.source import generate_feed_blocks, parse_ramp_rows
from tsdiff_runtime.feeds.stdout import StdoutFeed
from tsdiff_runtime.generator import Generator
from tsdiff_runtime.progress import log
from tsdiff_runtime.request import require_positive_integer
from tsdiff_runtime.workers import read_ahead

MESSAGE_SECONDS = 0.1  # of signal in one message, if the sample rate exceeds the feed's `max_row_rate`
MAX_MESSAGE_VALUES = 2**20
# A chunk is generated and encoded at once: large enough to amortize fixed costs, small enough to start fast.
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS, CHUNK_SECONDS = 1024, 2**14, 0.25


def stream_to(
    generator: Generator,
    to: str = "-",
    *,
    speed: float = 1,
    start: StartTime = "now",
    rows: int | None = None,
    over: int | str | None = None,
    block: int | None = None,
    qos: int = 1,
    queue_mb: float = 16,
    onset: int | None = None,
    seed: int | None = None,
    inject: Any = None,
    extrapolate: bool = False,
    conditions: Mapping[str, Any] | None = None,
    **named_conditions: Any,
) -> int:
    """Stream generated rows, and return the number sent, not counting those dropped in a broker outage.

    `start`, `onset`, `seed`, `inject`, `extrapolate` and the conditions are those of `Generator.generate`.

    Args:
        generator: The model that generates the rows.
        to: "-" for stdout, `mqtt[s]://HOST/TOPIC` or `opc.tcp://HOST:PORT`.
        speed: A multiple of the model's sample rate. Infinity disables pacing.
        rows: The number of rows. By default the stream runs until it is interrupted.
        over: The rows, or a duration such as "8h", in which a condition range moves to its end value.
        block: The rows per message.
        qos: The MQTT quality of service: 0, 1 or 2.
        queue_mb: The megabytes of MQTT messages to keep while the broker is unreachable.
    """
    schema, seed = generator.metadata.schema, resolve_seed(seed)
    sample_rate, max_block_size = schema.sample_rate or 1, MAX_MESSAGE_VALUES // len(schema.channels)
    if not speed > 0:
        raise TsdiffError(f"--speed is {speed}, expected a number above 0, or inf for no pacing.")
    if block is not None and require_positive_integer(block, "--block") > max_block_size:
        raise TsdiffError(f"--block is {block:,}, expected at most {max_block_size:,} for this model.")
    row_count = None if rows is None else require_positive_integer(rows, "--rows")
    ramp_rows = None if over is None else parse_ramp_rows(over, sample_rate)
    if not schema.sample_rate:
        log.info("The training data had no sample rate, so the stream has one row per second.")

    with _open_feed(to, qos, queue_mb, is_paced=math.isfinite(speed)) as feed:
        batched_size = min(round(sample_rate * MESSAGE_SECONDS), MAX_CHUNK_ROWS)
        block_size = block or (1 if sample_rate <= feed.max_row_rate else batched_size)
        chunk_size = min(max(MIN_CHUNK_ROWS, sample_rate * CHUNK_SECONDS), MAX_CHUNK_ROWS)
        chunk_size = block_size * math.ceil(chunk_size / block_size)
        # In real time, a row is sent at its timestamp, starting with the next whole second.
        is_real_time = is_now(start) and speed == 1
        next_second = datetime.fromtimestamp(math.ceil(time.time()), timezone.utc).astimezone()
        timebase = _resolve_timebase(next_second if is_real_time else start, schema)
        start_date = datetime.fromtimestamp(timebase.start_time, get_timezone(timebase.timezone))
        blocks = generate_feed_blocks(
            generator,
            row_count,
            ramp_rows,
            chunk_size,
            {**(conditions or {}), **named_conditions},
            start=start_date if schema.sample_rate else None,
            onset=onset,
            seed=seed,
            inject=inject,
            extrapolate=extrapolate,
        )

        def encode_chunk(chunk: RowChunk) -> tuple[RowChunk, Sequence[Any]]:
            return chunk, feed.encode_messages(chunk, block_size)

        pacer = Pacer(feed, sample_rate * speed, timebase.start_time if is_real_time else None)
        chunks = split_into_chunks(blocks, chunk_size, timebase)
        with closing(blocks), closing(read_ahead(map(encode_chunk, chunks))) as encoded_chunks:
            for chunk, messages in encoded_chunks:
                if not chunk.first_row:
                    feed.start_stream(chunk, block_size)
                    start_text = format_timestamp(timebase.start_time, timebase.timezone)
                    log.info(f"Streaming to {feed.destination} from {start_text}, seed {seed}.")
                if not pacer.send_messages(messages, block_size, len(chunk)):
                    break
    # Only the last message can be shorter than `block_size`, and `close` raises if that one is dropped.
    return pacer.sent_row_count - feed.dropped_message_count * block_size


def _resolve_timebase(start: StartTime, schema: Schema) -> Timebase:
    """Timestamps always have a UTC offset: this machine's, if neither `schema` nor `start` has one."""
    sample_rate = schema.sample_rate or 1
    schema = structs.replace(schema, sample_rate=sample_rate)
    start_time, zone = resolve_start(start, schema)
    if not zone:
        local_start = datetime.fromtimestamp(start_time, timezone.utc).replace(tzinfo=None)
        start_time, zone = resolve_start(local_start.astimezone(), schema)
    return Timebase(start_time, zone, sample_rate)


def _open_feed(destination: str, qos: int, queue_mb: float, is_paced: bool) -> Feed:
    # The errors do not quote `destination`, because it may contain a password.
    if destination == "-":
        return StdoutFeed()
    try:
        url = urlsplit(destination, allow_fragments=False)
        _ = url.port
    except ValueError:
        raise TsdiffError("--to has an invalid host or port, expected a port from 0 to 65535.") from None
    if url.scheme in ("mqtt", "mqtts"):
        with require_extra("mqtt", "Streaming to MQTT"):
            from tsdiff_runtime.feeds.mqtt import MqttFeed
        return MqttFeed(url, qos, queue_mb, is_paced)
    if url.scheme == "opc.tcp":
        with require_extra("opcua", "Streaming over OPC UA"):
            from tsdiff_runtime.feeds.opcua import OpcUaFeed
        return OpcUaFeed(url)
    raise TsdiffError(
        "--to takes - for stdout, mqtt://HOST/TOPIC, mqtts://HOST/TOPIC or opc.tcp://HOST:PORT. "
        "For a file, redirect stdout or use `generate`."
    )
