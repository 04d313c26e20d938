import pytest

from ckpttool.store.runs.names import numbering_of


@pytest.mark.parametrize(
    ("name", "series", "counters", "step"),
    [
        ("checkpoint-500", "checkpoint-*", (500,), 500),
        ("model.ckpt-1000", "model.ckpt-*", (1000,), 1000),
        ("epoch=3-step=120.ckpt", "epoch=*-step=*.ckpt", (3, 120), 120),
        ("epoch=3-step=120-v2.ckpt", "epoch=*-step=*.ckpt", (3, 120), 120),
        ("val_loss=0.25-epoch=03.ckpt", "val_loss=*-epoch=*.ckpt", (3,), None),
        ("epoch=3-reward=-1.5e-03.ckpt", "epoch=*-reward=*.ckpt", (3,), None),
        ("weights.02-0.45.hdf5", "weights.*-*.hdf5", (2,), 2),
        ("cp-0007.weights.h5", "cp-*.weights.h5", (7,), 7),
        ("model010000.pt", "model*.pt", (10_000,), 10_000),
        ("100_net_G.pth", "*_net_G.pth", (100,), 100),
        ("resnet50_iter_0000900_fp16.pt", "resnet50_iter_*_fp16.pt", (900,), 900),
        ("lr0.01_epoch3_fold2.pt", "lr0.01_epoch*_fold2.pt", (3,), None),
        ("sd-v1-4-step100.ckpt", "sd-v1-4-step*.ckpt", (100,), 100),
        ("step100_v1_4.pt", "step*_v1_4.pt", (100,), 100),
        ("model_v2_500.pt", "model_v2_*.pt", (500,), 500),
        ("model_v2_05.pt", "model_v2_*.pt", (5,), 5),
        ("conv2_5.pt", "conv2_*.pt", (5,), 5),
        ("step100_rank1.pt", "step*_rank1.pt", (100,), 100),
    ],
)
def test_a_name_gives_its_series_and_step(name, series, counters, step):
    numbering = numbering_of(name)
    assert (numbering.series, numbering.counters, numbering.step) == (series, counters, step)


@pytest.mark.parametrize(
    "name",
    [
        *("last.ckpt", "last-v1.ckpt", "model.h5", "resnet101.pt", "llama-7b.pth", "model_seed_2.pt", "fold3.pt"),
        *("consolidated.01.pth", "mp_rank_01_model_states.pt", "version_3", "run-2", "rng_state_1.pth"),
        *("model-00001-of-00003.safetensors", "pytorch_model-00002-of-00003.bin"),
        *("sd-v1-4.ckpt", "v1-5-pruned.safetensors", "model_V2_1.pt", "net-v1.2.10.pth", "version_1_2.pt"),
    ],
)
def test_other_numbers_are_no_steps(name):
    assert numbering_of(name) is None
