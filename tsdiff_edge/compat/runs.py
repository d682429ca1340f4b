"""Migrate run directories of formats 1 and 2 as they load."""

from collections.abc import Mapping

from torch import Tensor

from tsdiff_edge.compat.decoder import migrate_decoder_tensors
from tsdiff_edge.compat.format1_stages import OctaveCosineWhitening, WarpedScaling
from tsdiff_edge.compat.tensor_names import migrate_tensor_names
from tsdiff_edge.recipes.base import choose_network
from tsdiff_edge.recipes.registry import RECIPES
from tsdiff_edge.recipes.selection import get_recipe_id
from tsdiff_edge.recipes.stages import STAGE_TYPES
from tsdiff_edge.recipes.window import choose_rounding
from tsdiff_edge.settings import Settings
from tsdiff_runtime.bundle.compat.recipe import read_recipe_record
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.recipe import Choice, RecipeRecord

# A resumed run of format 1 keeps its stages, so a directory of any format may name these two.
STORED_STAGE_TYPES = STAGE_TYPES | {"warped": WarpedScaling, "octave_cosine": OctaveCosineWhitening}


def migrate_run(
    format_version: int,
    description: bytes,
    metadata: ModelMetadata,
    settings: Settings,
    tensors: dict[str, Tensor],
) -> tuple[RecipeRecord, dict[str, Tensor]]:
    """Return the recipe record and the checkpoint in the current format. `description` is run.json."""
    record = read_recipe_record(description) or _infer_record(metadata, settings, tensors)
    return record, migrate_decoder_tensors(migrate_tensor_names(tensors) if format_version < 3 else tensors)


def _infer_record(metadata: ModelMetadata, settings: Settings, tensors: Mapping[str, Tensor]) -> RecipeRecord:
    """Format 1 stored no record, so it is inferred from the checkpoint's keys."""

    def has_tensor(key: str) -> bool:
        return f"teacher.stages.{key}" in tensors

    is_warped = any(channel.warp for channel in metadata.schema.channels)
    low_rank = "filtered_low_rank" if settings.stages.filter_order else "low_rank"
    stages = (
        ("scaling", "warped" if is_warped else settings.stages.scaling, "stages.scaling", True),
        ("coupling", "regime_coupling", "stages.coupling", has_tensor("coupling.noise")),
        ("whitening", low_rank, "stages.whitening", has_tensor("whitening.basis.modes")),
        ("whitening", "octave_cosine", "stages.whitening", has_tensor("whitening.cosines")),
        ("speed", "time_stretch", "stages.speed_condition", metadata.speed_condition),
    )
    recipe = RECIPES[get_recipe_id(settings)]
    return RecipeRecord(
        recipe.id,
        "The run is of format 1, which recorded no reasons.",
        choose_rounding(settings),
        tuple(Choice(name, method, "As trained.", key) for name, method, key, is_used in stages if is_used),
        choose_network(settings),
        recipe.choose_distillation(settings),
    )
