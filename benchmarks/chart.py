"""The README's chart, drawn from the first table of docs/performance.md: python -m benchmarks.chart > FILE.svg"""

import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
WIDTH, LEFT, RIGHT, TOP, ROW = 720, 290, 60, 44, 28


def speeds() -> list[tuple[str, float]]:
    first_section = PAGE.read_text(encoding="utf-8").split("\n## ")[1]
    rows = re.findall(r"^\| `[\w-]+` \| ([^|]+) \|.*? \*\*([\d.]+)x\*\* ", first_section, re.MULTILINE)
    return sorted(((label, float(speed)) for label, speed in rows), key=lambda row: -row[1])


def chart() -> str:
    rows = speeds()
    unit, bottom = (WIDTH - LEFT - RIGHT) / rows[0][1], TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" width="{WIDTH}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#292524">',
        '<rect width="100%" height="100%" rx="8" fill="#fafaf9"/>',
        '<text x="16" y="26" font-weight="600">Training speed as a multiple of tuned TRL\'s, on two CPU cores</text>',
    ]
    for number, (label, speed) in enumerate(rows):
        top = TOP + ROW * number
        parts += [
            f'<text x="{LEFT - 10}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{speed * unit:.0f}" height="20" rx="2" fill="#d97706"/>',
            f'<text x="{LEFT + speed * unit + 6:.0f}" y="{top + 15}">{speed:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{bottom}" stroke="#292524" stroke-dasharray="3 3"/>',
        f'<text x="{LEFT + unit:.0f}" y="{bottom + 16}" text-anchor="middle">TRL</text>',
    ]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    print(chart(), end="")
