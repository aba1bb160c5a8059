"""The README's chart of the headline measures."""

import math
from collections.abc import Mapping
from html import escape

# The groups of the chart. Each has the names of measures, with their labels.
GROUPS = {
    "Against making a copy with the usual tool": {
        "export of a ladder of the small model": "Export six GGUFs (llama.cpp)",
        "export of a ties merge": "Export a TIES merge (mergekit)",
        "export of a slerp merge": "Export a SLERP merge (mergekit)",
        "first fp8, warm": "First load as FP8 (llm-compressor)",
        "first gguf-q4_k_m of the small model": "First load as Q4_K_M (llama.cpp)",
        "first load of DCP, optimizer apart": "First load of a DCP checkpoint (PyTorch)",
        "first LoRA merge, warm": "First load with a LoRA (PEFT)",
    },
    "Against loading plain BF16 files": {
        "fp8, in process": "First load as FP8, in process",
        "a LoRA, in process": "First load with a LoRA, in process",
        "renamed, `safe_open`": "Renamed tensors, under run",
        "renamed, warm": "Renamed tensors, from a bare mount",
    },
}
HEADLINES = [name for labels in GROUPS.values() for name in labels]

WIDTH, ROW = 800, 24
# The scale is logarithmic, so twice as fast and half as fast are equally far from a tie.
TIE, PER_DOUBLING = 460, 48


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}×"


def text(x: float, row: int, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{row * ROW + 16}"{more}>{escape(words)}</text>'


def bar(row: int, label: str, ratio: float) -> list[str]:
    end = TIE + PER_DOUBLING * math.log2(ratio)
    colour = "#2b7bba" if ratio >= 1 else "#d9822b"
    place = f'x="{min(TIE, end):.0f}" y="{row * ROW + 3}" width="{abs(end - TIE):.0f}" height="17"'
    figure = text(max(TIE, end) + 6, row, times(ratio))
    return [text(24, row, label), f'<rect {place} fill="{colour}"/>', figure]


def chart(ratios: Mapping[str, float]) -> str:
    """An SVG of the ratios, which are by the names of HEADLINES."""
    parts, row = [text(TIE, 0, "slower ← | → faster", ' text-anchor="middle"')], 1
    for group, labels in GROUPS.items():
        parts.append(text(12, row, group, ' font-weight="bold"'))
        bars = [(ratios[name], label) for name, label in labels.items()]
        for at, (ratio, label) in enumerate(sorted(bars, reverse=True), row + 1):
            parts += bar(at, label, ratio)
        row += len(bars) + 1
    height = row * ROW + 8
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="M{TIE},{ROW}V{height - 4}" stroke="gray"/>', *parts, "</svg>\n",
    ])  # fmt: skip
