"""Each row's speed as a multiple of its baseline's, on a log scale, beside its target."""

import html
import math

LEFT, WIDTH, STEP = 400, 440, 26
TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32)


def place(speedup):
    return LEFT + WIDTH * math.log(speedup / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])


def draw(rows):
    bottom = STEP * (len(rows) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 30} {bottom + 50}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    ]
    for tick in TICKS:
        x, colour = place(tick), "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} 10V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x:.0f}" y="{bottom + 15}" text-anchor="middle">{tick:g}</text>')
    for number, row in enumerate(rows, 1):
        y, must = STEP * number, row.as_speedup(row.must)
        label = html.escape(f"{row.work} / {row.against}".replace("`", ""))
        colour = "#16794a" if row.speedup >= must else "#c42b2b"
        parts.append(f'<text x="{LEFT - 10}" y="{y + 4}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M{place(must):.0f} {y - 9}v18" stroke="black" stroke-width="2"/>')
        parts.append(f'<circle cx="{place(row.speedup):.0f}" cy="{y}" r="5" fill="{colour}"/>')
    caption = "Speed as a multiple of the baseline's. The dot is measured; the bar is the target."
    parts.append(f'<text x="{LEFT + WIDTH}" y="{bottom + 38}" text-anchor="end">{caption}</text>')
    return "\n".join([*parts, "</svg>\n"])
