"""Write synthetic token pairs for audio-tokens.yaml into ./final_rvq_pairs. Each clip counts up through the codes."""

from pathlib import Path

import torch

FIRST_CODE, CODES = 49_152, 256  # The codes come after SmolLM2's own tokens.
CLIPS, PAIRS, CONTEXT, CONTINUATION = 4, 100, 16, 16


def main() -> None:
    folder, generator = Path("final_rvq_pairs"), torch.Generator().manual_seed(0)
    if folder.exists():  # It may hold real pairs, which must not be overwritten or mixed with these.
        raise SystemExit(f"{folder}/ exists already. Train on it, or remove it and run this again.")
    folder.mkdir()
    for clip in range(CLIPS):
        starts = torch.randint(CODES, (PAIRS, 1), generator=generator)
        rows = FIRST_CODE + (starts + torch.arange(CONTEXT + CONTINUATION)) % CODES
        pairs = [{"input_ids": row[:CONTEXT].clone(), "labels": row[CONTEXT:].clone()} for row in rows]
        torch.save(pairs, folder / f"clip{clip}_rvq_pairs.pt")
    print(f"Wrote {CLIPS * PAIRS} pairs to {folder}/")


if __name__ == "__main__":
    main()
