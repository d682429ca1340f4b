"""Makers' conventions, as data. docs/reference/plant-files.md says which were checked against a manual."""

from collections.abc import Callable
from typing import NamedTuple


class ExportFormat(NamedTuple):
    """A text export. All patterns ignore letter case, and those for columns match a whole heading."""

    name: str = ""
    signature: str = ""  # matches from the start of a row, in the top rows joined by "," and "\n"
    header_offset: int = 0  # non-empty rows from the signature to the header
    has_units: bool = False  # the row below the header holds units, whatever their spelling
    ignored: str = ""  # bookkeeping columns
    comment_prefix: str = ""  # starts the rows that are not data
    tag: str = ""  # columns that together name a tag in the long layout
    value: str = ""
    machine: str = ""  # columns that may name a machine
    quality: str = ""  # quality columns, which follow their value column
    good_quality: str = ""  # a key of QUALITY_CODES, or the one cell that means good
    rate_column: str = ""  # its cell in the units row is the seconds between rows
    starts_with_seconds: bool = False  # the first column is time, whatever its heading
    has_side_settings: bool = False  # no header: six columns per channel, with settings in the first three
    has_key_value_header: bool = False  # each channel has a time in ms and a value, below rows of key, value


GENERIC_FORMAT = ExportFormat()
EXPORT_FORMATS = (
    ExportFormat("Campbell", "TOA5,", 1, has_units=True, ignored="RECORD|RECNBR"),
    ExportFormat("Campbell", "TOACI1,", 1, ignored="RECORD|RECNBR"),
    ExportFormat(
        "HOBO", "#,.*GMT", ignored="#|(Coupler|Host|Button|Stopped|Started|End Of File|(Good|Bad) Battery).*"
    ),
    ExportFormat(
        "WinCC", "(?=.*VarName)(?=.*TimeString).*VarValue", ignored="Time_ms|Checksum", comment_prefix="$RT_",
        quality="Validity", good_quality="1",
    ),
    ExportFormat(
        "InfluxDB", r"(?=.*\b_time\b).*\b(table|_field|_measurement)\b", comment_prefix="#",
        ignored="column_1|result|table|_start|_stop", tag="_measurement|_field", value="_value",
        machine="[^_].*",
    ),
    ExportFormat("Home Assistant", "entity_id,state,last_changed", tag="entity_id", value="state"),
    ExportFormat("Ignition", "((path|value|quality|timestamp)(,|$)){4}", tag="path", value="value"),
    ExportFormat(
        "FactoryTalk", ";?Date,Time,Millitm,", ignored="Marker|Internal", quality=r"Sts_\d+|Status",
        good_quality="empty",
    ),
    ExportFormat("LI-COR", "DATAH,.*\nDATAU,", has_units=True, ignored="DATAH|(NANO)?SECONDS|NDX|CHK"),
    ExportFormat(
        "TwinCAT", "Name,[^,\n]*(,Name,[^,\n]*)*,*\n(SymbolComment|Data-Type),", has_key_value_header=True
    ),
    ExportFormat("Studio 5000", "Header:,Date,Time,", ignored="Header:"),
    ExportFormat(
        "Rigol", ".*,Start,Increment", has_units=True, ignored="X|Start|Increment", rate_column="Increment"
    ),
    ExportFormat("Keysight", "(x-axis|Source|X|),.*\nseconds?,", has_units=True, starts_with_seconds=True),
    ExportFormat("Rigol", r"X,CH ?\d.*\n[^,]*\.", starts_with_seconds=True),
    ExportFormat("Tektronix", r"Record Length(,[^,\n]*){3},[-+.\d]", ignored="_.*", has_side_settings=True),
)  # fmt: skip


class QualityCodes(NamedTuple):
    """A column follows the convention if all its codes are `is_valid` and one `is_typical`."""

    is_valid: Callable[[int], bool]
    is_typical: Callable[[int], bool]
    is_good: Callable[[int], bool]


def _is_opc_da_good(code: int) -> bool:
    return code & 0xC0 == 0xC0


def _is_ignition_good(code: int) -> bool:
    return 192 <= code & 0xFFFF < 256


_OPC_DA_STATUSES = {*range(0, 0x24, 4), 0x40, 0x44, 0x50, 0x54, 0x58, 0xC0, 0xD8}  # without the limit bits
_IGNITION_SUBCODES = {0, 1, 2, 192, *range(200, 204), *range(256, 1024)}
# The first match wins. The keys are stored in models.
QUALITY_CODES = {
    # Severity is in bits 6 and 7. HDA adds flags from bit 16.
    "OPC DA": QualityCodes(lambda code: code & 0xFC in _OPC_DA_STATUSES, _is_opc_da_good, _is_opc_da_good),
    # The subcode is in the low 16 bits: uncertain from 256, bad from 512, error from 768.
    "Ignition": QualityCodes(
        lambda code: code & 0xFFFF in _IGNITION_SUBCODES, _is_ignition_good, _is_ignition_good
    ),
    # As in PROFIBUS PA, bits 6 and 7 are 2 or 3 for a good value.
    "WinCC": QualityCodes(lambda code: code < 256, lambda code: code == 128, lambda code: code & 0x80 > 0),
    # Severity is in the top two of 32 bits, and the bits of the mask are reserved.
    "OPC UA": QualityCodes(
        lambda code: not code & 0x3000_3860, lambda code: code > 0xFFFF, lambda code: code < 2**30
    ),
    # These two are never inferred from codes: words such as Good, and an empty cell for a good value.
    "words": QualityCodes(lambda code: False, bool, _is_opc_da_good),
    "empty": QualityCodes(lambda code: False, bool, lambda code: False),
}

# Codes for no reading, with either sign: nines, the ends of 16 and 32 bits, well logs', and Campbell's.
MISSING_CODES = [10**digits - fraction for digits in range(3, 10) for fraction in (1, 0.1, 0.01)]
MISSING_CODES += [32767, 32768, 65535, 2**31, 2**32, 3276.7, 3276.8, 6553.5, 999.25, 6999, 7999, 8888]
