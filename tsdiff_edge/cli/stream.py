"""The `stream` command."""

from typing import Annotated, Any

from tsdiff_edge.cli.common import DEFAULT_BUNDLE, build_option
from tsdiff_edge.cli.request_options import (
    BackendOption,
    ModelOption,
    open_model,
    parse_request_options,
    with_request_options,
)
from tsdiff_runtime.progress import log


@with_request_options("hi", "conditions", "onset", "inject", "seed", "extrapolate")
def stream(
    *,
    to: Annotated[
        str,
        build_option(
            "Destination", "- for JSON lines, mqtt[s]://HOST/TOPIC or opc.tcp://HOST:PORT.", metavar="URL"
        ),
    ] = "-",
    speed: Annotated[float, build_option("Time", "A multiple of real time; inf for no pacing.")] = 1,
    start: Annotated[
        str, build_option("Time", "The first row's date, in the plant's zone.", metavar="DATE")
    ] = "now",
    rows: Annotated[int | None, build_option("Time", "Stop after this many rows; by default never.")] = None,
    over: Annotated[
        str | None,
        build_option(
            "Conditions",
            "How long a range takes: rows, or 90s, 30min, 8h, 14d; by default --rows.",
            metavar="TIME",
        ),
    ] = None,
    block: Annotated[
        int | None,
        build_option("Destination", "Rows in a message; by default 1, or 0.1 s of vibration on a network."),
    ] = None,
    qos: Annotated[int, build_option("Destination", "MQTT's quality of service: 0, 1 or 2.")] = 1,
    queue: Annotated[
        float, build_option("Destination", "Messages to keep while the broker is unreachable.", metavar="MB")
    ] = 16,
    model: ModelOption = DEFAULT_BUNDLE,
    backend: BackendOption = "auto",
    **request_options: Any,
) -> None:
    """Send dated rows as they happen, to stdout, an MQTT broker or OPC UA clients."""
    from tsdiff_runtime.feeds import stream_to

    keywords = parse_request_options(request_options)
    with open_model(model, backend) as generator:
        row_count = stream_to(
            generator,
            to,
            speed=speed,
            start=start,
            rows=rows,
            over=over,
            block=block,
            qos=qos,
            queue_mb=queue,
            **keywords,
        )
    log.info(f"Sent {row_count:,} rows.")
