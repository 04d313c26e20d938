"""Time `ls` of a run of 200 checkpoints against `inspect` of one of them, for each of three kinds of run."""

import sys
from pathlib import Path

from measure import CKPT, compare, run

# A transformer of 24 narrow layers: 288 weights, and three tensors of AdamW's state for each.
MAKE_RUNS = """
import json, pathlib, sys, torch, safetensors.torch
work, count = pathlib.Path(sys.argv[1]), int(sys.argv[2])
model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(32, 4, 128) for _ in range(24)))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
log, scores = [], {}
for kind in ("trainer", "lightning", "script"):
    (work / kind).mkdir()
for epoch in range(count):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    schedule.step()
    step, loss = 500 * (epoch + 1), 1 / (epoch + 1)
    weights, slots = model.state_dict(), optimizer.state_dict()

    folder = work / "trainer" / f"checkpoint-{step}"
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    torch.save(slots, folder / "optimizer.pt")
    torch.save(schedule.state_dict(), folder / "scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    (folder / "config.json").write_text("{}")
    log.append({"step": step, "epoch": epoch + 1.0, "loss": loss, "grad_norm": 1.0, "learning_rate": 1e-3})
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}, indent=2))

    path = work / "lightning" / f"epoch={epoch}-step={step}.ckpt"
    scores[str(path)] = torch.tensor(loss)
    callbacks = {"ModelCheckpoint": {"best_model_path": str(path), "best_k_models": scores}}
    state = {"epoch": epoch, "global_step": step, "state_dict": weights, "callbacks": callbacks}
    torch.save(state | {"optimizer_states": [slots], "lr_schedulers": [schedule.state_dict()]}, path)

    state = {"model": weights, "optimizer": slots, "epoch": epoch, "step": step, "loss": loss}
    torch.save(state, work / "script" / f"epoch_{epoch}.pt")
"""


def main(work: Path, count: int = 200) -> None:
    run([sys.executable, "-c", MAKE_RUNS, work, str(count)])
    kinds = {"trainer": "Trainer's folders", "lightning": "Lightning's files", "script": "a script's files, by epoch"}
    for kind, title in kinds.items():
        one = {"inspect of one": [*CKPT, "inspect", min((work / kind).iterdir())]}
        compare(f"ls of {count}: {title}", [*CKPT, "ls", work / kind], one, rounds=5, reset=lambda: None)
