"""Draws the charts in docs/images from the tables of docs/performance.md: python -m benchmarks.chart"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
WIDTH, INK, OURS, THEIRS = 720, "#292524", "#d97706", "#78716c"


def _section(heading: str) -> str:
    return (DOCS / "performance.md").read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]


def _framed(title: str, height: int, parts: list[str]) -> str:
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">',
        '<rect width="100%" height="100%" rx="8" fill="#fafaf9"/>',
        f'<text x="16" y="26" font-weight="600">{title}</text>',
    ]
    return "\n".join([*frame, *parts, "</svg>", ""])


def speed_chart() -> str:
    left, right, first_top, row_height = 290, 60, 44, 28
    found = re.findall(r"^\| `[\w-]+` \| ([^|]+) \|.*? \*\*([\d.]+)x\*\* ", _section("Training, beside TRL"), re.M)
    rows = sorted(((label, float(speed)) for label, speed in found), key=lambda row: -row[1])
    unit, bottom, parts = (WIDTH - left - right) / rows[0][1], first_top + row_height * len(rows), []
    for number, (label, speed) in enumerate(rows):
        top = first_top + row_height * number
        parts += [
            f'<text x="{left - 10}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{top}" width="{speed * unit:.0f}" height="20" rx="2" fill="{OURS}"/>',
            f'<text x="{left + speed * unit + 6:.0f}" y="{top + 15}">{speed:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.0f} {first_top - 4}V{bottom}" stroke="{INK}" stroke-dasharray="3 3"/>',
        f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">TRL</text>',
    ]
    return _framed("Training speed as a multiple of tuned TRL's, on two CPU cores", bottom + 28, parts)


def quality_chart() -> str:
    left, right, top, bottom = 56, 40, 48, 300
    found = re.findall(r"^\| ([^|]+) \| \*\*([\d.]+)%\*\* \| ([\d.]+) \|", _section("Score against minutes"), re.M)
    rows = [(label.replace("`", ""), float(score), float(minutes)) for label, score, minutes in found]
    scores = range(int(min(row[1] for row in rows)) // 5 * 5, int(max(row[1] for row in rows)) // 5 * 5 + 6, 5)
    times = range(0, int(max(row[2] for row in rows)) // 10 * 10 + 11, 10)

    def across(minutes: float) -> int:
        return round(left + minutes / times[-1] * (WIDTH - left - right))

    def down(score: float) -> int:
        return round(bottom - (score - scores[0]) / (scores[-1] - scores[0]) * (bottom - top))

    parts = [f'<text x="{WIDTH // 2}" y="{bottom + 40}" text-anchor="middle">CPU minutes</text>']
    for score in scores:
        parts.append(f'<path d="M{left} {down(score)}H{WIDTH - right}" stroke="{INK}" opacity="0.12"/>')
        parts.append(f'<text x="{left - 10}" y="{down(score) + 4}" text-anchor="end">{score}%</text>')
    parts += [f'<text x="{across(each)}" y="{bottom + 20}" text-anchor="middle">{each}</text>' for each in times]
    above = -100
    for label, score, minutes in sorted(rows, key=lambda row: -row[1]):
        x, y, colour = across(minutes), down(score), OURS if label.startswith("Luthier,") else THEIRS
        anchor, gap = ("end", -10) if x > 2 * WIDTH / 3 else ("start", 10)
        above = max(y - 4, above + 15)  # A label moves down to keep clear of the one above it.
        parts.append(f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/>')
        parts.append(f'<text x="{x + gap}" y="{above}" text-anchor="{anchor}">{escape(label)}: {score}%</text>')
    return _framed("Accuracy on banking77's test rows, for the time spent", bottom + 52, parts)


CHARTS = {"speed": speed_chart, "quality": quality_chart}

if __name__ == "__main__":
    for name, draw in CHARTS.items():
        (DOCS / "images" / f"{name}.svg").write_text(draw(), encoding="utf-8")
