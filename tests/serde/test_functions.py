import io
import logging
import subprocess
import sys
import warnings
import zipfile
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn

from fedq import serde
from fedq.serde import TorchDeserializationException
from support.marks import needs_gpu
from support.serde import (
    DTYPES,
    Branch,
    Call,
    described,
    garbled,
    saved,
    scripts,
    tensors,
    touch,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::UserWarning")
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])
TYPED_READERS = [serde.to_torch_module, serde.to_torch_tensor, serde.to_torch_module_or_tensor]


def in_format(obj, zipped):
    return saved(obj, _use_new_zipfile_serialization=zipped)


@given(tensors(DTYPES["torch"]))
def test_tensors_pass_to_and_from_plain_torch(tensor):
    assert described(torch.load(io.BytesIO(serde.from_torch(tensor)))) == described(tensor)
    assert described(serde.to_torch_tensor(saved(tensor))) == described(tensor)


def test_bytes_files_and_paths_are_all_read(tmp_path):
    data, path = saved(torch.arange(3)), tmp_path / "tensor.pt"
    path.write_bytes(data)
    after_a_header = io.BytesIO(b"header" + data)
    after_a_header.seek(6)

    with path.open("rb") as file:
        for source in (data, bytearray(data), memoryview(data), path, str(path), file):
            assert serde.to_torch_tensor(source).tolist() == [0, 1, 2]
        assert not file.closed
    assert serde.to_torch_tensor(after_a_header).tolist() == [0, 1, 2]


def test_writers_check_no_type_and_hand_their_arguments_to_the_saver():
    for write in (
        serde.from_torch,
        serde.from_torch_module,
        serde.from_torch_tensor,
        serde.from_torch_module_or_tensor,
    ):
        assert torch.load(io.BytesIO(write({"a": 1}))) == {"a": 1}
    assert serde.from_torch(1, _use_new_zipfile_serialization=False).startswith(b"\x80\x02")
    extra = {"note": ""}
    data = serde.from_torch(torch.jit.script(Branch()), {"note": "hello"})
    torch.jit.load(io.BytesIO(data), _extra_files=extra)
    assert extra == {"note": b"hello"}
    with pytest.raises(TypeError, match="no_such_option"):
        serde.from_torch(1, no_such_option=True)


def test_only_scripted_and_traced_objects_are_torchscript():
    assert all(serde.is_torchscript_instance(script) for script, _ in scripts())
    assert not any(map(serde.is_torchscript_instance, [Branch(), torch.ones(1), touch, None]))


def test_trusted_torchscript_loads_as_a_module_without_a_warning():
    for script, output in scripts():
        with warnings.catch_warnings(action="error"):
            data = serde.from_torch(script)
            module = serde.to_torch_module(data, trusted=True)

        assert module(torch.ones(2)).tolist() == output
        with pytest.raises(TorchDeserializationException, match="wrong type"):
            serde.to_torch(data, torch.jit.ScriptFunction, trusted=True)


@pytest.mark.parametrize("read", TYPED_READERS)
@pytest.mark.parametrize(
    "build", [Branch, lambda: torch.jit.script(Branch())], ids=["pickle", "script"]
)
def test_code_is_refused_before_torch_loads_anything(monkeypatch, read, build):
    data, calls = serde.from_torch(build()), []
    monkeypatch.setattr(torch, "load", lambda *args, **_: calls.append(args))
    monkeypatch.setattr(torch.jit, "load", lambda *args, **_: calls.append(args))

    with pytest.raises(TorchDeserializationException, match=r"code.*trusted=True"):
        read(data)
    assert not calls


@both_formats
def test_a_pickles_code_runs_only_when_trusted(tmp_path, monkeypatch, zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    mark = tmp_path / "ran"
    data = in_format(Call(touch, str(mark)), zipped)

    with pytest.raises(TorchDeserializationException, match="trusted=True"):
        serde.to_torch_tensor(data)
    assert not mark.exists()
    serde.to_torch_tensor(data, trusted=True)
    assert mark.exists()


def test_a_pickled_module_loads_when_trusted_or_when_its_classes_are_allowed():
    data = serde.from_torch(Branch())

    with torch.serialization.safe_globals([Branch]):
        allowed = serde.to_torch_module(data)
    for module in (allowed, serde.to_torch_module_or_tensor(data, trusted=True)):
        assert module(torch.ones(2)).tolist() == [2, 3]
    with pytest.raises(TorchDeserializationException, match=r"support\.serde\.Branch"):
        serde.to_torch_module(data)


@pytest.mark.parametrize("read", TYPED_READERS)
def test_a_state_dict_is_the_wrong_type_and_that_error_has_no_cause(read, caplog):
    with pytest.raises(TorchDeserializationException, match="found OrderedDict") as caught:
        read(saved(Branch().state_dict()))

    assert caught.value.__cause__ is None
    assert caplog.record_tuples == [("fedq.serde", logging.ERROR, str(caught.value))]


def test_a_parameter_is_a_tensor_and_any_type_may_be_asked_for():
    assert type(serde.to_torch_tensor(saved(Branch().weight))) is nn.Parameter
    assert list(serde.to_torch(saved(Branch().state_dict()), (Tensor, dict))) == ["weight"]


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("source", [b"", b"junk", None, 2**40, "no/such/file", io.StringIO("text")])
def test_unreadable_input_has_its_cause_chained(source, trusted, caplog):
    with pytest.raises(TorchDeserializationException, match="cannot read") as caught:
        serde.to_torch_tensor(source, trusted=trusted)

    assert caught.value.__cause__ is not None
    assert caplog.record_tuples == [("fedq.serde", logging.ERROR, str(caught.value))]


@both_formats
def test_input_cut_short_anywhere_is_refused(zipped):
    data = in_format(torch.ones(3), zipped)

    for length in range(len(data)):
        with pytest.raises(TorchDeserializationException, match="cannot read"):
            serde.to_torch_tensor(data[:length])


@both_formats
@given(st.data())
def test_garbled_input_gives_a_tensor_or_the_one_error(zipped, data):
    content = data.draw(garbled(in_format(torch.ones(2, 3), zipped)))

    with suppress(TorchDeserializationException):
        assert isinstance(serde.to_torch_tensor(content), Tensor)


def test_an_archive_that_inflates_is_refused():
    inflating = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(torch.zeros(10**5)))) as source,
        zipfile.ZipFile(inflating, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))

    with pytest.raises(TorchDeserializationException, match="unpacks to more"):
        serde.to_torch_tensor(inflating.getvalue())
    assert serde.to_torch_tensor(inflating.getvalue(), trusted=True).shape == (10**5,)


def test_the_old_format_cannot_show_memory_that_it_did_not_fill():
    data = in_format(torch.ones(20), zipped=False)
    without_values = data[: data.rindex(b"\x80\x02]")] + b"\x80\x02]."

    for _ in range(20):
        torch.full((20,), 7.0)  # Freed at once, for the next allocation to find.
        assert serde.to_torch_tensor(without_values).tolist() == [0] * 20


@both_formats
@pytest.mark.parametrize("trusted", [False, True])
def test_tensors_load_on_the_cpu_unless_told_otherwise(monkeypatch, zipped, trusted):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:99")
    data = in_format(torch.ones(2), zipped)

    assert serde.to_torch_tensor(data, trusted=trusted).is_cpu
    with pytest.raises(TorchDeserializationException, match="CUDA"):
        serde.to_torch_tensor(data, trusted=trusted, map_location=None)
    assert serde.to_torch_tensor(data, trusted=trusted, map_location="meta").is_meta


@needs_gpu
@both_formats
def test_a_tensor_goes_to_the_gpu_that_is_asked_for(zipped):
    tensor = serde.to_torch_tensor(in_format(torch.arange(3), zipped), map_location="cuda")

    assert (tensor.is_cuda, tensor.tolist()) == (True, [0, 1, 2])


@pytest.mark.processes
def test_fedq_needs_no_torch_and_only_the_syft_package_needs_protobuf():
    program = (
        "import sys, fedq; assert 'torch' not in sys.modules\n"
        "sys.modules['google.protobuf'] = None\n"
        "import fedq.serde; print('imported')\n"
        "import fedq.serde.syft"
    )

    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.stdout == "imported\n"
    assert "fedq[syft]" in result.stderr.splitlines()[-1]
