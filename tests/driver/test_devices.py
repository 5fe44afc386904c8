"""Naming devices and statuses."""

import pytest
from cuda.bindings.driver import CUresult

from gpu import devices
from gpu.devices import find_device, select_devices
from gpu.driver import status
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure

pytestmark = pytest.mark.host

UUID = "8f6c1a2b-0000-4abc-9def-0123456789ab"
MACHINE = [
    DeviceInfo("software", 0, "software", "50f70000-0000-4000-8000-000000000000", None, 1),
    DeviceInfo("cuda", 0, "first", f"GPU-{UUID[:-1]}0", "0000:17:00.0", 1),
    DeviceInfo("cuda", 3, "second", f"GPU-{UUID}", "0000:e3:00.0", 1),
]


@pytest.mark.parametrize(
    ("spec", "positions"),
    [
        ("auto", [0, 1, 2]),
        ("cuda", [1, 2]),
        ("software", [0]),
        ("0", [1]),
        ("3", [2]),
        *[(spec, [2]) for spec in (UUID, f"GPU-{UUID}", UUID.upper())],
        *[(spec, [2]) for spec in ("e3:00", "E3:00.0", "0000:e3:00.0", "00000000:E3:00.0")],
    ],
)
def test_a_device_has_many_names(spec, positions):
    assert find_device(spec, MACHINE) == positions


@pytest.mark.parametrize("spec", ["", "gpu", "-1", "1.5", "\u0663", "GPU-12", "e3:zz", "../e3:00"])
def test_a_malformed_id(spec):
    with pytest.raises(Failure) as caught:
        select_devices([spec])
    assert caught.value.code is Code.InvalidId


@pytest.mark.parametrize(("spec", "index"), [("1", 1), ("ff:1f", None), (f"0{UUID[1:]}", None)])
def test_a_missing_device(spec, index):
    with pytest.raises(Failure) as caught:
        find_device(spec, MACHINE)
    assert caught.value.code is Code.DeviceNotFound
    assert caught.value.members == {"index": index, "count": 3}


def test_another_vendors_card(tmp_path, monkeypatch):
    (tmp_path / "0000:03:00.0").mkdir()
    (tmp_path / "0000:03:00.0" / "vendor").write_text("0x1002\n")
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    for look in (lambda: find_device("03:00", MACHINE), lambda: select_devices(["03:00"])):
        with pytest.raises(Failure) as caught:
            look()
        assert caught.value.code is Code.UnsupportedVendor
        assert caught.value.members == {"vendor": "AMD"}


def test_each_software_gives_one_more_device():
    pair = select_devices(["software", "software"])
    assert find_device("1", pair) == find_device(pair[1].uuid, pair) == [1]


def test_without_a_driver_auto_falls_back_and_cuda_does_not(monkeypatch):
    monkeypatch.setattr(devices, "_LIBCUDA", "libno-such-driver.so.1")
    assert [device.kind for device in select_devices(["auto"])] == ["software"]
    for spec in ("cuda", "0"):
        with pytest.raises(Failure) as caught:
            select_devices([spec])
        assert caught.value.code is Code.CudaNotAvailable


def test_every_status_has_its_name_and_a_meaning():
    for result in CUresult:
        assert status.name_of(int(result)) == result.name
        assert status.status_named(result.name) == int(result)
    assert len({status.meaning_of(known) for known in status.Status}) == len(status.Status)
    assert status.name_of(12345) == "CUDA_ERROR_12345"
    assert status.status_named("OUT_OF_MEMORY") is None
