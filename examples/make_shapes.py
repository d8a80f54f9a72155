"""Draws sample pictures into shapes/, with a folder for each label."""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDES, SIZE, EACH = {"triangle": 3, "square": 4, "circle": 60}, 128, 16

if Path("shapes").exists():
    sys.exit("shapes exists already. Move it away first.")
random.seed(0)
for label, sides in SIDES.items():
    Path("shapes", label).mkdir(parents=True)
    for number in range(EACH):
        picture = Image.new("RGB", (SIZE, SIZE), "white")
        around = random.randint(45, 83), random.randint(45, 83), random.randint(20, 42)
        colour = f"hsl({random.randrange(360)}, 70%, 45%)"
        ImageDraw.Draw(picture).regular_polygon(around, sides, rotation=random.randrange(90), fill=colour)
        picture.save(f"shapes/{label}/{number}.png")
