"""Draw docs/performance.png from the saved results of `encode.py`.

python benchmarks/plot.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]

saved = json.loads((ROOT / "benchmarks/results/encode.json").read_text())
results = [result for result in saved["results"] if result["case"] == "large"]
methods = list(dict.fromkeys(result["method"] for result in results))

figure, panels = plt.subplots(1, len(methods), figsize=(11, 2.9), sharey=True, layout="constrained")
for panel, method in zip(panels, methods, strict=True):
    own = [result for result in results if result["method"] == method]
    for key, label, style in [("peer_us", "QDP's best backend", "C1o-"), ("us", "qloader", "C0-")]:
        points = [(r["n"], r[key] / r["fill_us"]) for r in own if key in r]
        panel.plot(*zip(*points, strict=True), style, label=label, linewidth=2, markersize=4)
    panel.axhline(1, color="grey", linestyle=":", label="a plain fill")
    panel.set(title=method, xlabel="qubits", yscale="log", xticks=[8, 16, 24])
    panel.spines[["top", "right"]].set_visible(False)
ticks = [1, 2, 5, 10, 20, 50, 100, 200]
panels[0].set_yticks(ticks, map(str, ticks))
panels[0].set_ylabel("time ÷ fill (lower is better)")
panels[0].legend(frameon=False, fontsize=8, loc="upper left")
figure.suptitle(f"Encoding 512 MiB of complex64 states on an {saved['machine']['device']}")
figure.savefig(ROOT / "docs/performance.png", dpi=130)
