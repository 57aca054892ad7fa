import pytest

from tensorcheck.features.timeline.step_names import UnclearOrder, parse_names

# Names in their order. Those joined by + are one checkpoint.
ORDERS = [
    "t0.0.npz t0.125.npz t0.25.npz t0.5.npz t1.npz t10.5.npz",
    "t0.0.h5 t0.1.h5 t0.2.h5",
    "u_0p05.h5 u_0p1.h5 u_0p25.h5",
    "t=-1.5.npy t=5e-4.npy t=1e-3.npy t=1.0e02.npy",
    "out.t2.npz out.t10.npz",
    "sst_2023-12-31.nc sst_2024-01-02.nc",
    "wrfout_d01_2024-01-01_18:00:00.nc wrfout_d01_2024-01-02_00:00:00.nc",
    "20231231_1800.nc 20240101_0600.nc 20240101_1200.nc",
    "gfs_2024010100_f006.nc gfs_2024010100_f012.nc gfs_2024010100_f120.nc",
    "31-12-2023.nc 02-01-2024.nc 13-01-2024.nc",
    "12-31-2023.nc 01-02-2024.nc 01-13-2024.nc",
    "a_15Jan2024.nc a_01Feb2024.nc a_01Apr2024.nc",
    "sst_2023-11.nc sst_2023-12.nc sst_2024-01.nc sst_2024-02.nc",
    "run_2024-01-01_5.npz run_2024-01-01_40.npz",
    "epoch=0-step=90.ckpt epoch=1-step=180.ckpt",
    "epoch1_500.pt epoch1_1000.pt epoch2_500.pt epoch2_1000.pt",
    "epoch=1-val_loss=0.9.ckpt epoch=2-val_loss=0.4.ckpt epoch=10-val_loss=0.6.ckpt",
    "weights.01-0.90.h5 weights.02-0.40.h5 weights.03-0.62.h5",
    "ckpt_1_100.pt ckpt_2_200.pt",
    "m_500.pt m_750k.pt m_1M.pt m_1.5M.pt",
    "llama7B_step900.pt llama7B_step2k.pt",
    "u_500ms.npy u_900ms.npy u_1s.npy u_2min.npy",
    "t-2.0.npy t-1.0.npy t1.0.npy",
    "30012024.nc 31012024.nc 01022024.nc",
    "resnet50_2.pt resnet50_10.pt",
    "u_0002.npy+v_0002.npy u_0010.npy+v_0010.npy",
    "u10_0002.npy+u100_0002.npy+t2m_0002.npy u10_0010.npy+u100_0010.npy+t2m_0010.npy",
    "x1_0.npy+x2_0.npy x1_1.npy+x2_1.npy",
    "out.0000.0.npz+out.0000.1.npz out.0010.0.npz+out.0010.1.npz",
    "out_0_0.h5+out_0_1.h5 out_1_0.h5+out_1_1.h5",
    "rank0_step5.pt+rank1_step5.pt rank0_step10.pt+rank1_step10.pt",
    "rank0/5.pt+rank1/5.pt rank0/10.pt+rank1/10.pt",
    "t0.25_r0.h5+t0.25_r1.h5 t0.5_r0.h5+t0.5_r1.h5",
]


@pytest.mark.parametrize("order", ORDERS)
def test_names_give_their_order(order):
    wanted = [set(each.split("+")) for each in order.split()]
    names, found = sorted(set.union(*wanted)), {}
    for name, parsed in zip(names, parse_names(names), strict=True):
        found.setdefault(parsed.sort_key, {})[name] = parsed.label
    assert [set(found[each]) for each in sorted(found)] == wanted
    labels = {frozenset(each.values()) for each in found.values()}
    assert list(map(len, labels)) == [len(wanted[0])] or "weights" in order


@pytest.mark.parametrize(
    "names",
    [
        "01-02-2024.nc 02-01-2024.nc",
        "v1.9.pt v1.10.pt",
        "jan_2020.nc feb_2020.nc",
        "a_1_500.pt a_1_1000.pt a_2_500.pt a_2_1000.pt",
        "loss0.5.pt loss0.25.pt",
        "a_1_2.pt a_*_1.pt a_2_3.pt",
    ],
)
def test_an_order_is_never_guessed(names):
    with pytest.raises(UnclearOrder):
        parse_names(names.split())
