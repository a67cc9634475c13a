"""Train a small Mamba model to predict the next character of a text, then let it write.

    python examples/character_model.py [--text book.txt] [--block mamba2] [--steps 600] [--prompt "The "]

With no file it reads the language reference that comes with Python (the Python Software Foundation's, 0.4 MB).
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from ranvier import scan

BLOCKS = {"mamba": scan.Mamba, "mamba2": lambda width: scan.Mamba2(width, d_state=32, headdim=32)}
CONTEXT, BATCH = 128, 16


class CharacterModel(nn.Module):
    def __init__(self, characters, block, width=128, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(depth))
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, characters))

    def forward(self, codes, caches=None):
        hidden = self.embedding(codes)
        for norm, block, cache in zip(self.norms, self.blocks, caches or [None] * len(self.blocks), strict=True):
            hidden = hidden + block(norm(hidden), cache)
        return self.head(hidden)

    def bits_per_character(self, passages):
        return F.cross_entropy(self(passages[:, :-1]).mT, passages[:, 1:]) / math.log(2)

    @torch.no_grad()
    def generate(self, prompt, count, temperature=0.7):
        """One call reads the prompt into the caches. After that each character costs the same, however many came."""
        caches, pieces = [block.new_cache(1) for block in self.blocks], [prompt[None]]
        for _ in range(count):
            logits = self(pieces[-1], caches)[:, -1]
            pieces.append(torch.multinomial((logits / temperature).softmax(-1), 1))
        return torch.cat(pieces, 1)[0]


def train(model, passages, steps):
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps + 1)
    for step in range(1, steps + 1):
        loss = model.bits_per_character(passages[torch.randint(len(passages), (BATCH,))])
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: {loss.item():.2f} bits a character")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--block", choices=BLOCKS, default="mamba2")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--prompt", default="The ")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    # Some of the reference's topics repeat others; dropping repeated paragraphs keeps the held-out part unseen.
    reference = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    text = options.text.read_text(encoding="utf-8-sig") if options.text else reference
    if len(text) < 20 * CONTEXT or not options.prompt:
        parser.error(f"the text needs at least {20 * CONTEXT} characters, and the prompt at least one")

    alphabet = sorted(set(text + options.prompt))
    code_of = {character: code for code, character in enumerate(alphabet)}
    codes, prompt = (torch.tensor([code_of[c] for c in part], device=options.device) for part in (text, options.prompt))
    held_out = min(len(codes) // 10, 256 * CONTEXT)
    torch.manual_seed(0)
    model = CharacterModel(len(alphabet), BLOCKS[options.block]).to(options.device)
    train(model, codes[:-held_out].unfold(0, CONTEXT + 1, 1), options.steps)
    with torch.no_grad():
        bits = model.bits_per_character(codes[-held_out:].unfold(0, CONTEXT + 1, CONTEXT)).item()
    print(f"held out: {bits:.2f} bits a character\n")
    print("".join(alphabet[code] for code in model.generate(prompt, 300).tolist()))
    return bits


if __name__ == "__main__":
    main()
