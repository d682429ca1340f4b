"""Sample a run directory's teacher with PyTorch."""

from collections import deque
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.devices import choose_device
from tsdiff_edge.models.diffusion import DiffusionModel
from tsdiff_edge.settings import SamplingSettings
from tsdiff_edge.training.cuda_graphs import wrap_in_cuda_graphs
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.threads import shard_network
from tsdiff_runtime.backends.base import count_windows_within, run_in_chunks
from tsdiff_runtime.bundle.manifest import compute_sha256
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.generator import Generator
from tsdiff_runtime.inputs import Inputs


def load_teacher(
    path: str | Path,
    *,
    backend: str = "auto",
    sampler: str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
) -> Generator:
    """Return a generator for a run directory. `sampler`, `steps` and `guidance` default to its settings."""
    if backend == "tensorrt":
        raise TsdiffError(f"TensorRT runs only bundles. Create one with: tsdiff-edge export {path} --trt")
    run, device = Run.load(path), choose_device(backend)
    run.require_finished()
    if steps is None and sampler == "ddpm":  # it loses noise power unless it takes every step
        steps = run.settings.diffusion.timesteps
    arguments = {"sampler": sampler, "steps": steps, "guidance": guidance}
    changes = {f"sampling.{key}": value for key, value in arguments.items() if value is not None}
    return create_teacher_generator(
        run, run.build_teacher(), run.settings.with_changes(changes).sampling, device
    )


def create_teacher_generator(
    run: Run, teacher: DiffusionModel, sampling: SamplingSettings, device: torch.device
) -> Generator:
    backend = TeacherBackend(teacher, sampling, device)
    # The hash includes the sampler, or `merge` would accept shards from different ones.
    digest = compute_sha256(run.compute_teacher_sha256().encode() + msgspec.json.encode(sampling))
    reopen = partial(
        load_teacher, run.path.resolve(), backend=device.type, **msgspec.structs.asdict(sampling)
    )
    artifacts = run.recipe.load_artifacts(run, teacher, backend, sampling.steps)
    return Generator(
        run.metadata, backend, digest, reopen=reopen, load_assessment=run.fit_assessment_model, **artifacts
    )


def get_reference_sampling(teacher: DiffusionModel) -> SamplingSettings:
    """Return the settings of the deterministic solver whose trajectories a student follows."""
    changes = {
        "sampling.sampler": teacher.samplers[0],
        "sampling.steps": teacher.settings.distillation.teacher_steps,
    }
    return teacher.settings.with_changes(changes).sampling


class TeacherBackend:
    """A `Backend` that runs the solver in `sampling`. It moves `model` to `device`."""

    workers = 1  # PyTorch is multi-threaded itself

    def __init__(self, model: DiffusionModel, sampling: SamplingSettings, device: torch.device) -> None:
        if sampling.sampler not in model.samplers:
            raise TsdiffError(
                f"The sampler is {sampling.sampler}, but this run's recipe has only: "
                f"{', '.join(model.samplers)}."
            )
        self._model, self._sampling, self._device = model.to(device), sampling, device
        uses_graphs = device.type == "cuda" and model.supports_cuda_graphs
        self._network = wrap_in_cuda_graphs(model.denoiser) if uses_graphs else shard_network(model.denoiser)
        self.batch_size = count_windows_within(model.batch_values[device.type], model.metadata)
        self.name = f"torch-{device.type}"
        self.description = (
            f"PyTorch {torch.__version__}, {'FP16' if uses_graphs else 'FP32'}, "
            f"{sampling.steps} {sampling.sampler} steps, guidance {sampling.guidance:g}"
        )

    def run(self, inputs: Inputs) -> np.ndarray:
        return run_in_chunks(self._sample_batch, inputs, self.batch_size)

    def close(self) -> None:
        pass

    @torch.no_grad()
    def _sample_batch(self, inputs: Inputs) -> np.ndarray:
        model = self._model
        batch = Batch.from_inputs(
            {name: torch.tensor(array, device=self._device) for name, array in inputs.items()}
        )
        conditioning = model.build_conditioning(batch, self._network)
        (state,) = deque(model.iter_solver_states(conditioning, self._sampling), maxlen=1)
        return model.unscale_values(model.decode_state(state, conditioning), batch).cpu().numpy()
