"""Every preset's graphs: their precision, their operators, and NVIDIA's parser and builder."""

# ruff: noqa: E402  (the imports need torch, so they follow the skip)

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the train extra")

import onnx

from released.models import get_model_directory
from tsdiff_edge.data.recordings import Recording, Recordings
from tsdiff_edge.models.unet import HEAD_WIDTH, AttentionWeights, GroupNorm
from tsdiff_edge.settings import list_presets, load_settings
from tsdiff_edge.training.cuda_graphs import run_in_half_precision
from tsdiff_edge.training.prepare import prepare_run
from tsdiff_export.half import HalfBackend
from tsdiff_export.mixed_precision import list_layers, select_sensitive_layers, to_mixed_precision
from tsdiff_export.onnx_export import compute_known_answer, export_onnx, export_sampler
from tsdiff_export.student import Student
from tsdiff_export.trt import Fp16Error, benchmark_engine, export_fp16_sampler
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.backends.accuracy import compute_relative_error
from tsdiff_runtime.backends.cpu import CpuBackend
from tsdiff_runtime.backends.gpu import get_gpu_batch_size
from tsdiff_runtime.bundle.manifest import TOLERANCES, Bundle, KnownAnswer
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.bundle.validation.graph import check_graph
from tsdiff_runtime.device.builder import build_engine, parse_network
from tsdiff_runtime.engines.inputs import SamplerInputEncoder

# TensorRT-RTX's parser is newer than JetPack 6's. Add an operator here only if onnx-tensorrt's
# docs/operators.md lists it for TensorRT 10.3 or earlier.
TENSORRT_10_3_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Exp", "Erf", "Sin", "Cos", "Clip", "Sigmoid", "HardSigmoid", "Softmax"),
    *("Conv", "Gemm", "MatMul", "AveragePool", "MaxPool", "InstanceNormalization", "Resize"),
    *("Cast", "Concat", "Constant", "ConstantOfShape", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Floor", "Sqrt", "GatherElements", "Log", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    *("ArgMax", "Range", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    *("Abs", "Atan", "Pow", "Reciprocal", "Greater", "Max", "Min", "Neg", "Relu", "Round", "Sign", "Where"),
}
CASES = [
    (preset, variant) for preset in list_presets() if preset != "plant" for variant in ("plain", "regimes")
]
CASES += [("default", "narrow")]
# The exporter's time grows with the depth. A preset's "plain" case covers its full network.
SHALLOW_NETWORK = {"network.widths": (32, 32), "network.blocks": 1, "network.decoder_blocks": 1}
IGNORE_TIMING_CACHE = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorRT-RTX has none


@dataclass
class ExportedStudent:
    student: Student
    metadata: ModelMetadata
    answer: KnownAnswer
    graphs: dict
    fp16_error: float


def build_student(preset, variant, step_count, directory):
    """Return a student with fitted stages and random weights, and its metadata.

    The "regimes" variant also has classes, speeds and a window length that needs padding.
    """
    rng, has_regimes = np.random.default_rng(0), variant == "regimes"
    recordings = []
    for unit in range(12):
        conditions = {"hi": np.linspace(1, 0, 120)}
        if has_regimes:
            conditions |= {"regime": rng.choice(["idle", "climb", "cruise"], 120), "fault": "ab"[unit % 2]}
            conditions["rpm"] = 1000 + 500 * (unit % 3)
        rows = rng.normal(size=(120, 3)) + rng.normal(size=3) + conditions["hi"][:, None]
        recordings.append(Recording(rows * [1, 30, 0.01] + [0, 9000, 1], conditions))
    changes = {"data.window": 21, **SHALLOW_NETWORK} if has_regimes else {"data.window": 16}
    settings = load_settings(preset).with_changes(changes)
    run = prepare_run(Recordings.join(recordings), settings, directory / "run")
    student = Student(run.build_teacher(), step_count, variant == "narrow").eval()
    student.crop_margin = 3 if settings.distillation.matching_updates and not has_regimes else 0
    torch.manual_seed(0)
    for layer in student.modules():
        # A new network's last layers are zero, which would hide every error before them.
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    return student, run.metadata


def build_student_with_offset(offset, directory):
    """Return a narrow student whose last block adds `offset` to a channel, and whose head subtracts it."""
    student, metadata = build_student("default", "narrow", 1, directory)
    unet = student.model.denoiser.unet
    with torch.no_grad():
        unet.decoders[-1][-1].second.bias[0] += offset
        unet.head.bias -= offset * unet.head.weight[:, 0].flatten()
    return student, metadata


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def exported(request, tmp_path_factory):
    preset, variant = request.param
    step_count = 2 if request.param == ("default", "regimes") else 1  # more steps are slow to build
    student, metadata = build_student(preset, variant, step_count, tmp_path_factory.mktemp(preset))
    fp32_graph, answer = export_sampler(student, metadata)
    fp16_graph, error = export_fp16_sampler(student, metadata, answer)
    return ExportedStudent(student, metadata, answer, {"fp32": fp32_graph, "fp16": fp16_graph}, error)


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx", reason="needs the test-tensorrt extra")


def list_operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node]


def count_float_layers(rtx, graph):
    """Return the number of floating-point layers by (layer type, output dtype), as NVIDIA parses them."""
    _builder, network, _parser = parse_network(rtx, graph)
    layers = (network.get_layer(index) for index in range(network.num_layers))
    keys = ((layer.type.name, layer.get_output(0).dtype.name) for layer in layers)
    return Counter(key for key in keys if key[1] in ("FLOAT", "HALF"))


def test_fp16_is_close_to_fp32_but_not_equal(exported):
    assert 1e-6 < exported.fp16_error <= TOLERANCES["fp16"]
    assert {parameter.dtype for parameter in exported.student.parameters()} == {torch.float32}


def test_the_emulation_of_an_fp32_graph_matches_pytorch(exported):
    output = HalfBackend(exported.metadata, exported.graphs["fp32"]).run(exported.answer.inputs)
    assert compute_relative_error(exported.metadata, output, exported.answer.output) < 1e-5


def test_graphs_use_only_what_tensorrt_10_3_accepts(exported):
    for graph in exported.graphs.values():
        model = onnx.load_from_string(graph)
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
        assert set(list_operators(graph)) - TENSORRT_10_3_OPERATORS == set()
        tensors = (*model.graph.input, *model.graph.output)
        assert {tensor.type.tensor_type.elem_type for tensor in tensors} == {onnx.TensorProto.FLOAT}


def test_graphs_pass_bundle_validation(exported):
    for graph in exported.graphs.values():
        check_graph(graph, SamplerInputEncoder(exported.metadata).shapes)


@IGNORE_TIMING_CACHE
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nvidia_builds_an_engine(exported, rtx, precision, caplog):
    graph, shapes = exported.graphs[precision], SamplerInputEncoder(exported.metadata).shapes
    assert len(build_engine(rtx, graph, shapes, get_gpu_batch_size(exported.metadata)).plan) > len(graph) / 4
    assert "Error" not in caplog.text


@IGNORE_TIMING_CACHE
def test_nvidia_builds_a_plants_sampler_and_a_released_decoder(plant_bundle, rtx, caplog):
    bundle = Bundle.read(plant_bundle)
    (decoder,) = Bundle.read(get_model_directory(2, "works") / "model.tsdiff").decoders
    batch_size = get_gpu_batch_size(bundle.manifest.card)
    for graph, shapes, max_batch_size in (
        (bundle.graphs["fp32"], bundle.manifest.inputs, batch_size),
        (bundle.graphs["fp16"], bundle.manifest.inputs, batch_size),
        (decoder.content, decoder.inputs, decoder.batch_sizes[-1]),
    ):
        assert set(list_operators(graph)) - TENSORRT_10_3_OPERATORS == set()
        assert len(build_engine(rtx, graph, shapes, max_batch_size).plan) > len(graph) / 4
    assert "Error" not in caplog.text
    layer_counts = count_float_layers(rtx, bundle.graphs["fp16"])
    assert layer_counts["CONVOLUTION", "HALF"] > 0
    assert layer_counts["CONVOLUTION", "FLOAT"] == 0


def test_only_the_unet_is_fp16_and_its_norms_and_attention_weights_are_not(exported, rtx):
    assert {dtype for _, dtype in count_float_layers(rtx, exported.graphs["fp32"])} == {"FLOAT"}
    step_count, modules = exported.student.steps, list(exported.student.model.denoiser.unet.modules())
    norm_count, attention_count, linear_count = (
        step_count * sum(isinstance(module, module_type) for module in modules)
        for module_type in (GroupNorm, AttentionWeights, torch.nn.Linear)
    )
    layer_counts = count_float_layers(rtx, exported.graphs["fp16"])
    assert layer_counts["CONVOLUTION", "HALF"] > 0
    assert layer_counts["CONVOLUTION", "FLOAT"] == 0
    assert layer_counts["NORMALIZATION", "FLOAT"] == norm_count
    assert layer_counts["SOFTMAX", "FLOAT"] == attention_count
    # Of an attention's two products, only that with the values is FP16. No product outside the U-Net is.
    assert layer_counts["MATRIX_MULTIPLY", "HALF"] == linear_count + attention_count

    model = onnx.load_from_string(exported.graphs["fp16"])
    cast_targets = Counter(node.attribute[0].i for node in model.graph.node if node.op_type == "Cast")
    # The U-Net casts up to three inputs and one output, a norm one of each, and an attention two and one.
    assert cast_targets[onnx.TensorProto.FLOAT16] <= 3 * step_count + norm_count + attention_count
    assert cast_targets[onnx.TensorProto.FLOAT] == step_count + norm_count + 2 * attention_count


def test_autocast_of_a_teacher_stays_close_to_fp32(exported):
    noise, condition, *regime = map(torch.from_numpy, exported.answer.inputs.values())
    arguments = (noise, torch.tensor([1.0]), condition, regime[0] if regime else None)
    with torch.no_grad():
        output = run_in_half_precision(exported.student.model.denoiser, arguments)
        expected = exported.student.model.denoiser(*arguments)
    assert output.dtype == torch.float32
    assert 0 < (output - expected).std() < 0.01 * expected.std()


def test_autocast_does_not_overflow_the_attention():
    queries = 300 * torch.randn(2, 1, 5, HEAD_WIDTH, generator=torch.Generator().manual_seed(0)).half()
    assert not ((queries / HEAD_WIDTH**0.5) @ queries.transpose(2, 3)).isfinite().all()
    weights = run_in_half_precision(AttentionWeights(), (queries, queries))
    assert torch.equal(weights, AttentionWeights()(queries.float(), queries.float()))


def test_an_overflow_that_onnx_runtime_hides_is_rejected(tmp_path, monkeypatch):
    student, metadata = build_student("default", "narrow", 1, tmp_path)
    last_block = student.model.denoiser.unet.decoders[-1][-1]
    with torch.no_grad():
        student.model.denoiser.unet.upsamplers[-1].narrow.bias += 60_000
        last_block.second.weight.zero_()
        last_block.first.weight.zero_()
        last_block.second.bias += 60_000  # their sum exceeds FP16's maximum of 65,504
        student.model.denoiser.unet.head.weight *= 1e-4
    answer = compute_known_answer(student, metadata)
    graph = export_onnx(to_mixed_precision(student), answer.inputs)
    assert np.isfinite(CpuBackend(metadata, graph).run(answer.inputs)).all()
    monkeypatch.setattr("tsdiff_export.trt.export_onnx", lambda *_: graph)  # whichever layers stay in FP32
    with pytest.raises(Fp16Error, match="overflows"):
        export_fp16_sampler(student, metadata, answer)


@IGNORE_TIMING_CACHE
def test_only_the_layers_that_fail_in_fp16_stay_in_fp32(tmp_path, rtx):
    student, metadata = build_student_with_offset(1000, tmp_path)
    graph, error = export_fp16_sampler(student, metadata, compute_known_answer(student, metadata))
    assert error < TOLERANCES["fp16"]
    layer_counts = count_float_layers(rtx, graph)
    assert layer_counts["CONVOLUTION", "HALF"] == 5  # the stem, the encoder's two, and both resamplers
    assert build_engine(rtx, graph, SamplerInputEncoder(metadata).shapes, 8).plan


def test_the_layers_that_overflow_are_selected(tmp_path):
    student, metadata = build_student_with_offset(100_000, tmp_path)
    inputs = compute_known_answer(student, metadata).inputs
    layers = select_sensitive_layers(student, metadata, inputs, list_layers(student), 0.5)
    assert {name.split("unet.")[1] for name in layers} == {"decoders.0.0", "head"}


def test_attention_scores_beyond_the_fp16_range_do_not_overflow(tmp_path):
    student, metadata = build_student("default", "plain", 1, tmp_path)
    attention = student.model.denoiser.unet.middle[-1]
    with torch.no_grad():
        attention.project.bias[: 2 * HEAD_WIDTH] += 150  # every score is about 127,000
        attention.project.weight[: 2 * HEAD_WIDTH] = 0
    _, error = export_fp16_sampler(student, metadata, compute_known_answer(student, metadata))
    assert error < TOLERANCES["fp16"]


def test_nvidias_parser_and_builder_failures_raise_errors(loaded_bundle, rtx):
    with pytest.raises(TsdiffError, match="cannot read the graph"):
        parse_network(rtx, b"not ONNX")
    incomplete_shapes = {"noise": loaded_bundle.manifest.inputs["noise"]}
    with pytest.raises(TsdiffError, match="could not build"), pytest.warns(DeprecationWarning):
        build_engine(rtx, loaded_bundle.graphs["fp32"], incomplete_shapes, 8)


def test_export_without_a_gpu_says_where_the_engine_is_built(bundle, no_driver, caplog):
    assert benchmark_engine(bundle).status == "unavailable"
    assert "No engine was built here" in caplog.text
    assert "built on the device" in caplog.text


def test_export_with_a_gpu_builds_verifies_and_times_the_engine(
    bundle, fake_trt, cache_directory, monkeypatch
):
    monkeypatch.setattr("tsdiff_export.trt.BENCHMARK_SECONDS", 0.01)
    result = benchmark_engine(bundle)
    assert result.status == "passed"
    assert result.precision == "fp16"
    assert result.windows_per_second > 0
    assert list(cache_directory.glob("*.fp16.engine"))
