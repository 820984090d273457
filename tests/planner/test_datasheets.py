import pytest

from headrace.errors import HeadraceError
from headrace.planner.datasheets import DATASHEETS, Datasheet, parse_gpu


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx-4070-ti-super"),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", "rtx-4060-laptop"),
        ("5080 mobile", "rtx-5080-laptop"),
        ("rtx3080ti", "rtx-3080-ti"),
        ("RTX_3060 12 GB", "rtx-3060"),
        ("3060-8GB", "rtx-3060-8gb"),
        ("NVIDIA H200", "h200"),
    ],
)
def test_a_gpu_is_found_however_it_is_written(name, key):
    assert parse_gpu(name) == DATASHEETS[key]


def test_a_gpu_is_described_whole_or_by_what_differs():
    assert parse_gpu("bandwidth=448GB/s, SMs=48,mhz=1560,vram=16G") == Datasheet(16, 48, 1560, 448)
    assert parse_gpu("RTX 4060,vram=48GiB") == DATASHEETS["rtx-4060"]._replace(gibibytes=48)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rtx-4071-super", "choose from rtx-4070-super"),
        ("3060 6gb", "no data sheet"),
        ("vram=16GiB,sms=48", "not a whole description"),
        ("rtx-4090,sms=0", "'sms=0' is not part of a description"),
        ("rtx-4090,cores=9", "'cores=9' is not part of a description"),
        ("rtx-4090,vram=much", "--gpu 'much' is not a size"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(HeadraceError, match=message):
        parse_gpu(text)
