"""The members of a bundle, and its detection of corruption."""

import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tsdiff_runtime import TsdiffError
from tsdiff_runtime.bundle.manifest import FORMAT_VERSION, Bundle


def rewrite_bundle(bundle, path, change):
    with zipfile.ZipFile(bundle) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_a_bundle_holds_only_its_documented_members(bundle):
    names = {"manifest.json", "sampler_fp32.onnx", "sampler_fp16.onnx", "known_answer.npz", "series.npz"}
    assert set(zipfile.ZipFile(bundle).namelist()) == names | {"assessment.msgpack"}


def test_a_newer_format_is_refused_by_name(bundle, tmp_path):
    def increment_version(name, content):
        return json.dumps({"format_version": FORMAT_VERSION + 1}) if name == "manifest.json" else content

    with pytest.raises(TsdiffError, match=f"format_version {FORMAT_VERSION + 1}.*Upgrade"):
        Bundle.read(rewrite_bundle(bundle, tmp_path / "new.tsdiff", increment_version))


def test_a_changed_graph_fails_its_checksum(bundle, tmp_path):
    changed = rewrite_bundle(
        bundle, tmp_path / "a", lambda name, content: content + b"\0" * name.endswith("32.onnx")
    )
    with pytest.raises(TsdiffError, match="checksum"):
        Bundle.read(changed)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(offset=st.integers(-600, 3000), xor_mask=st.integers(0, 255))
def test_corruption_is_refused_or_changes_nothing(bundle, tmp_path_factory, offset, xor_mask):
    content, original = bytearray(bundle.read_bytes()), Bundle.read(bundle)
    content[offset] ^= xor_mask
    path = tmp_path_factory.getbasetemp() / "damaged.tsdiff"
    path.write_bytes(content if xor_mask else content[:offset])
    try:
        loaded = Bundle.read(path)
    except TsdiffError as error:
        assert "damaged.tsdiff" in str(error)
    else:
        assert (loaded.manifest, loaded.graphs) == (original.manifest, original.graphs)
