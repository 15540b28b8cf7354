"""Draw a step's peak against the cards that people have."""

from collections.abc import Mapping

import numpy as np
from matplotlib.patches import Patch

from trainfit.memory.usage import Role, Usage
from trainfit.units import GiB
from trainfit.views.style import (
    ALARM,
    LIMIT,
    Picture,
    fill_style,
    headline,
    label_bars,
    legend,
    new_figure,
    picture,
    styled,
)

CARDS = (16, 24, 80)  # sold as GB, and close to that many GiB
USABLE = 0.85  # a rule of thumb: the rest goes to the CUDA context, workspaces and fragmentation


def verdict(peak: int) -> str:
    """Whether a peak fits on each card: yes, no, or "tight" where it leaves little room."""

    def on(card: int) -> str:
        return "yes" if peak <= USABLE * card * GiB else "tight" if peak <= card * GiB else "no"

    return ", ".join(f"{card} GB: {on(card)}" for card in CARDS)


@styled
def cards(usages: Mapping[str, Usage], title: str = "") -> Picture:
    """One bar for each peak, by role, with a line for each card. The default title is a verdict."""
    highest = max(usage.peak for usage in usages.values())
    title = title or f"Will it fit? {verdict(highest)}"
    figure, axes = new_figure(height=2.1 + 0.38 * len(usages))
    left, keys = np.zeros(len(usages)), []
    for index, role in enumerate(Role):
        widths = np.array([usage.at_peak.by_role[role] / GiB for usage in usages.values()])
        drawn = axes.barh(list(usages), widths, 0.62, left, linewidth=0, **fill_style(index))
        left = left + widths
        if widths.any():
            keys.append(Patch(label=role, linewidth=0, **fill_style(index)))
    label_bars(axes, drawn, [f"{total:.1f} GiB" for total in left], limits=True)
    reach = 1.2 * max(highest / GiB, CARDS[1])  # far enough to show a card that is tight
    shown = [card for card in CARDS if card < reach]
    for card in shown:
        axes.axvline(card, **LIMIT)
    gaps = dict(zip(CARDS, np.diff([*CARDS, np.inf]), strict=True))
    shown = [card for card in shown if gaps[card] > 0.04 * reach]  # labels must not overlap
    top = axes.secondary_xaxis("top")
    top.set_xticks(shown, [str(card) for card in shown], color=ALARM)
    top.set_xlabel("cards, in GB", color=ALARM, loc="left")
    top.spines["top"].set_visible(False)
    axes.invert_yaxis()
    axes.set(xlabel="GiB of tensors at the peak", xlim=(0, reach))
    headline(figure, title)
    legend(figure, keys)
    described = (
        f"{label}: {usage.peak / GiB:.1f} GiB ({verdict(usage.peak)})."
        for label, usage in usages.items()
    )
    return picture(figure, f"{title}. {' '.join(described)}")
