"""Mistakes in adding up one gradient from several micro-batches."""

import math
from collections import deque
from dataclasses import dataclass, field

from trainfit.loop import events
from trainfit.loop.events import Mean, Site
from trainfit.loop.rules.base import Recent, Rule, counted, listed


@dataclass
class Window:
    """Backward passes from one place whose gradients were added together."""

    pieces: int = 0
    parameters: events.Parameters = frozenset()
    means: deque[Mean | None] = field(default_factory=lambda: deque(maxlen=256))
    spoiled: bool = False  # by an overflow or an exception: there is a reason to drop it
    rewritten: bool = False  # by hand, other than by a common factor
    rescaled: bool = False
    reweighted: bool = False  # edited between its pieces

    def equally_weighted_means(self) -> list[Mean]:
        """Its losses, if all are means that were multiplied by the same number."""
        means = [mean for mean in self.means if mean]
        if len(means) < len(self.means) or self.reweighted or self.rewritten:
            return []
        same = all(math.isclose(mean.weight, means[0].weight, rel_tol=1e-4) for mean in means)
        return means if same else []


class _WindowRule(Rule):
    """Follows each window until it is stepped, cleared, or left at the end."""

    lesson = "04_accumulation"

    def __init__(self) -> None:
        super().__init__()
        self.open: Recent[Site, Window] = Recent(Window)

    def on_backward(self, event: events.Backward) -> None:
        if not event.received:
            return
        window = self.open[event.site]
        window.pieces += 1
        window.parameters = event.received
        window.means.append(event.mean)
        window.spoiled |= not event.finite or event.in_closure
        window.reweighted |= window.rescaled or window.rewritten

    def on_edited(self, event: events.Edited) -> None:
        for window in self.open.values():
            if not window.parameters.isdisjoint(event.parameters):
                window.rewritten |= event.factor is None
                window.rescaled |= event.factor is not None

    def on_interrupted(self, event: events.Interrupted) -> None:
        for window in self.open.values():
            window.spoiled = True

    def on_step(self, event: events.Step) -> None:
        for site in [site for site, window in self.open.items() if window.parameters & event.live]:
            self.stepped(site, self.open.pop(site))

    def on_cleared(self, event: events.Cleared) -> None:
        for site, window in list(self.open.items()):
            trained = {parameter for parameter in window.parameters if parameter.held}
            window.parameters -= event.parameters
            # What is left may belong to a layer that no optimizer trains, or clears.
            if not window.parameters or (trained and trained <= event.parameters):
                self.cleared(site, self.open.pop(site), event)

    def on_end(self, event: events.End) -> None:
        if event.completed:
            for site, window in self.open.items():
                self.left(site, window)

    def stepped(self, site: Site, window: Window) -> None:
        pass

    def cleared(self, site: Site, window: Window, event: events.Cleared) -> None:
        pass

    def left(self, site: Site, window: Window) -> None:
        pass


@dataclass
class _Losses:
    run: int = 0  # pieces cleared since the last step
    longest: int = 0
    where: Site | None = None
    steps: int = 0
    steps_after_loss: int = 0
    by_hand: bool = False


class MicroBatchesDiscarded(_WindowRule):
    """From one place: backward, clear, backward, step. The step sees only the last piece."""

    name = "micro-batches-discarded"

    def __init__(self) -> None:
        super().__init__()
        self.losses: Recent[Site, _Losses] = Recent(_Losses)

    def cleared(self, site: Site, window: Window, event: events.Cleared) -> None:
        if window.pieces == 1 and not window.spoiled:
            losses = self.losses[site]
            losses.run += 1
            losses.where = event.site

    def stepped(self, site: Site, window: Window) -> None:
        losses = self.losses[site]
        losses.steps += 1
        losses.by_hand |= window.rewritten
        if losses.run and window.pieces == 1:
            losses.steps_after_loss += 1
            losses.longest = max(losses.longest, losses.run)
        losses.run = 0

    def left(self, site: Site, window: Window) -> None:
        losses = self.losses[site]
        untouched = not any(p.moved or p.held for p in window.parameters)
        if losses.run and losses.where and untouched and not window.rewritten:
            self.tell(losses.where, losses.run, certain=False)

    def on_end(self, event: events.End) -> None:
        super().on_end(event)
        for losses in self.losses.values():
            # A loop that skips a bad batch now and then loses some, but not before most steps.
            if losses.where and 2 * losses.steps_after_loss > losses.steps and not losses.by_hand:
                self.tell(losses.where, losses.longest, certain=losses.steps_after_loss > 1)

    def tell(self, site: Site, lost: int, *, certain: bool) -> None:
        self.report(
            site,
            "The gradients were cleared between the backward passes of one batch, so only the "
            f"last of {lost + 1} micro-batches counts. Clear once per update, outside the loop "
            "over micro-batches.",
            certain=certain,
        )


class MeanOfMeans(_WindowRule):
    """Certain for the marks of a split batch: a short last piece, or uneven padding."""

    name = "mean-of-means"

    def stepped(self, site: Site, window: Window) -> None:
        means = window.equally_weighted_means() or self.weighted_by_rows(window)
        counts = [mean.count for mean in means]
        if len(set(counts)) < 2:
            return
        padded = any(mean.count < mean.size for mean in means)
        ragged = len(set(counts[:-1])) == 1 and counts[-1] < counts[0]
        averaged = len(means) > 2 or means[0].weight != 1
        self.report(
            site,
            f"The micro-batches' losses are means over {listed(counts, 6)} "
            f"{'real tokens' if padded else 'terms'} and are not weighted by those counts, so a "
            "term in a small one counts for more. Sum each one's losses, and divide by the count "
            "in the whole batch.",
            certain=(padded or ragged) and averaged,
        )

    left = stepped

    @staticmethod
    def weighted_by_rows(window: Window) -> list[Mean]:
        """Its losses, if they are weighted by their size with padding, and padded unevenly."""
        means = [mean for mean in window.means if mean and mean.size]
        if len(means) < len(window.means) or window.reweighted:
            return []
        shares = {f"{mean.weight / mean.size:.4g}" for mean in means}
        filled = {mean.count / mean.size for mean in means}
        return means if len(shares) == 1 and len(filled) > 1 else []


class MeansNotDivided(_WindowRule):
    name = "means-not-divided"

    def stepped(self, site: Site, window: Window) -> None:
        means = window.equally_weighted_means()
        if len(means) > 1 and means[0].weight == 1 and not window.rescaled:
            self.report(
                site,
                f"The mean losses of {window.pieces} micro-batches are added up undivided, so the "
                f"gradient is about {window.pieces} times that of the whole batch. Multiply each "
                "by its share of the batch.",
                certain=False,
            )

    left = stepped


class ShortWindowUnderweighted(_WindowRule):
    name = "short-window-underweighted"

    def __init__(self) -> None:
        super().__init__()
        self.fullest: Recent[Site, int] = Recent(int)

    def stepped(self, site: Site, window: Window) -> None:
        full = self.fullest[site] = max(self.fullest[site], window.pieces)
        means = window.equally_weighted_means()
        if not means or window.pieces == full or window.rescaled:
            return
        if math.isclose(means[0].weight * full, 1, rel_tol=1e-4):
            self.report(
                site,
                f"A window of {counted(window.pieces, 'micro-batch')} is still divided by {full}, "
                f"so its gradient is {window.pieces / full:.2g} of what it should be. Divide by "
                "what the window really holds.",
                certain=False,
            )


class LastWindowNeverStepped(_WindowRule):
    name = "last-window-never-stepped"

    def __init__(self) -> None:
        super().__init__()
        self.fullest: Recent[Site, int] = Recent(int)

    def stepped(self, site: Site, window: Window) -> None:
        self.fullest[site] = max(self.fullest[site], window.pieces)

    def cleared(self, site: Site, window: Window, event: events.Cleared) -> None:
        # It may be a bad batch being dropped.
        self.tell(site, window, certain=False)

    def left(self, site: Site, window: Window) -> None:
        self.tell(site, window, certain=True)

    def tell(self, site: Site, window: Window, *, certain: bool) -> None:
        full = self.fullest[site]
        if window.spoiled or window.pieces >= full:
            return
        self.report(
            site,
            f"The optimizer steps after {full} micro-batches, but the gradients of the last "
            f"{window.pieces} were computed and never applied. Step after the final micro-batch "
            "too, and weight that window by what it holds.",
            certain=certain,
        )
