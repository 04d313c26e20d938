"""Check that Transformers loads the folders that ckpt writes, and computes the same from them as from the source.

It needs `transformers` and `accelerate`, and downloads the models from the hub. Name others to check those instead.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import ckpttool

MODELS = ("distilbert/distilgpt2", "google-t5/t5-small")
TEXT = "translate English to German: The weights are the same."
CONVERSIONS: dict[str, dict[str, Any]] = {
    "converted": {},
    "without ties": {"drop_shared": True},
    "sharded": {"max_shard_size": 50_000_000},
    "as .bin": {"to": "pytorch"},
    "cast to float16": {"dtype": "float16"},
    "sharded and cast to bfloat16": {"dtype": "bfloat16", "max_shard_size": 50_000_000},
}


def load(name: str | Path, dtype: str = "auto") -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
    require(not any(report.values()), f"{name} loads with {report}")
    return model.eval()


@torch.no_grad()
def logits(folder: Path, model: Any) -> torch.Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    output: torch.Tensor = model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})[0]
    return output


def save_as_bin(name: str, whole: Path, sharded: Path) -> None:
    """Save a model as Transformers 4 did, in one file and in shards. Transformers 5 no longer can."""
    model = load(name)
    for folder in (whole, sharded):
        model.config.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    torch.save(weights := model.state_dict(), whole / "pytorch_model.bin")
    shard_of = {key: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, key in enumerate(weights)}
    for shard in set(shard_of.values()):
        torch.save({key: tensor for key, tensor in weights.items() if shard_of[key] == shard}, sharded / shard)
    (sharded / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


def check_model(name: str, work: Path) -> None:
    whole, sharded, out = work / "whole", work / "sharded", work / "out"
    save_as_bin(name, whole, sharded)
    expected = {dtype: logits(whole, load(whole, dtype)) for dtype in ("float32", "float16", "bfloat16")}

    def compare(title: str, folder: Path, dtype: str = "float32") -> None:
        model = load(folder)
        require(model.dtype == getattr(torch, dtype), f"{title}: it loads as {model.dtype}")
        found, reference = logits(folder, model), expected[dtype]
        if dtype == "float16" and model._keep_in_fp32_modules:
            # T5 loads some weights as float32 whatever is asked for, so the source's were never rounded.
            source = load(whole, dtype)
            source.load_state_dict({key: tensor.half() for key, tensor in source.state_dict().items()})
            reference = logits(whole, source)
        require(torch.equal(found, reference), f"{title}: the logits differ")
        print(f"{name}, {title}: equal, and within {(found - expected['float32']).abs().max():.2g} of float32's")

    for title, choices in CONVERSIONS.items():
        ckpttool.convert(whole, out, **choices)
        compare(title, out, choices.get("dtype", "float32"))
        shutil.rmtree(out)
    ckpttool.convert(sharded, out)
    compare("from shards of .bin", out)
    ckpttool.convert(out, out, dtype="bfloat16", force=True)
    compare("cast in place", out, "bfloat16")
    ckpttool.restore(out, "s1")
    compare("restored", out)


def check_trainer(work: Path) -> None:
    """Resume a small run from a converted checkpoint, and compare it with the run that was never stopped."""

    def train(output: Path, checkpoint: Path | None = None) -> Any:
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (64, 8))]
        settings = transformers.TrainingArguments(
            str(output), max_steps=8, save_steps=4, logging_steps=2, use_cpu=True, disable_tqdm=True
        )
        trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=data)
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return trainer

    logged = train(work / "run").state.log_history[1]["loss"]
    stored = ckpttool.open_checkpoint(middle := work / "run" / "checkpoint-4")
    require((stored.iteration, stored.loss_history.values[-1, 0]) == (4, logged), "the step or the loss is wrong")
    train(work / "resumed", ckpttool.convert(middle, work / "converted", max_shard_size=2000).path)
    ends = [(work / run / "checkpoint-8" / "model.safetensors").read_bytes() for run in ("run", "resumed")]
    require(ends[0] == ends[1], "the resumed run differs")
    print("Trainer: the resumed run ends with the same bits")


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(failure)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        check_trainer(Path(temporary))
    for each in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            check_model(each, Path(temporary))
