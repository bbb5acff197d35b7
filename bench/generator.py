#!/usr/bin/env python3
"""Generate from a saved model in one way, and print each token's figures as JSON."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from meter import Meter
from transformers import AutoModelForCausalLM


def drop_from_page_cache(folders: list[Path]) -> None:
    for path in (path for folder in folders for path in folder.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--accelerate", metavar="SIZE", help="of weights; the rest stays on disk")
    parser.add_argument("--no-cache", action="store_true", help="as in a container with no room")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.model.parent) as spill:
        settings: dict[str, Any] = {"offload_folder": spill, "max_memory": {"cpu": args.accelerate}}
        settings = {"device_map": "auto", **settings} if args.accelerate else {}
        model: Any = AutoModelForCausalLM.from_pretrained(args.model, **settings)
        torch.manual_seed(0)
        tokens, cache = torch.randint(model.config.vocab_size, (8, 32)), None
        meter, scores = Meter(), []
        for _ in range(args.steps):
            if args.no_cache:
                drop_from_page_cache([args.model, Path(spill)])
            with torch.no_grad():
                result = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits.argmax(-1), result.past_key_values
            meter.end_step()
            scores.append(result.logits.max().item())
    print(json.dumps({**meter.figures(), "losses": scores}))


if __name__ == "__main__":
    main()
