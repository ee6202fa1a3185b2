"""The three kinds of traced run: a survey of the candidate, a record of the truth, and a trial against that record."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..common.nested import Form, Forms, broadcast, pair_inputs, pair_outputs
from .errors import UNSEEN, Rows, Target
from .hooks import RESULT, Call, Leaves, Site, Tracer, relay


@dataclass(eq=False)
class Point:
    """One tensor that both models have."""

    site: Site
    paths: tuple[str, str]  # where the candidate has it, and where the reference does
    form: Form
    target: Target
    feed: Target  # what the next layer gets in isolation
    gradient: "Point | None" = None
    is_gradient: bool = False


class Survey(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.forms: dict[Site, Forms] = {}  # in the order of execution
        self.callers: dict[Call, list[Call]] = {}
        self.values = 0  # in all outputs

    def visit(self, site: Site, leaves: Leaves) -> Leaves:
        self.forms[site] = {path: self.form(tensor) for path, tensor in leaves.items()}
        self.callers[site.call] = list(self.stack)
        self.values += 0 if site.entering else sum(tensor.numel() for tensor in leaves.values())
        return {}


class Record(Tracer):
    """Keeps the tensors for which the candidate has a partner, in `dtype`. At a site in `feeds` the run goes on from
    the value given there."""

    def __init__(
        self, forms: Mapping[Site, Forms], dtype: torch.dtype, feeds: Mapping[Site, Target] | None = None
    ) -> None:
        super().__init__()
        self.forms, self.dtype, self.feeds = forms, dtype, feeds or {}
        self.passes = 0
        self.unpaired: list[str] = []  # of the reference's outputs
        self.gradients: dict[tuple[Site, str], Tensor] = {}
        self._pieces: defaultdict[tuple[Site, str, str, Form], list[Tensor]] = defaultdict(list)
        self._kept: dict[tuple[torch.Size, float], Tensor] = {}

    def begin(self, rows: Tensor) -> None:
        super().begin(rows)
        self.passes += 1

    def visit(self, site: Site, leaves: Leaves) -> Leaves:
        forms = {path: self.form(tensor) for path, tensor in leaves.items()}
        pairs = (pair_inputs if site.entering else pair_outputs)(self.forms.get(site, {}), forms)
        if site == RESULT:
            self.unpaired = [path for path in leaves if path not in pairs.values()]
        replaced = {}
        for path, own in pairs.items():
            tensor = leaves[own]
            if site != RESULT and self.tokens is None:
                tensor = broadcast(tensor, self.forms[site][path])
                forms[own] = self.form(tensor)
            flat = tensor if self.tokens is None else tensor.reshape(self.tokens, -1)
            self._pieces[site, path, own, forms[own]].append(self.keep(flat))
            if site in self.feeds and forms[own].matches(self.forms[site][path]):
                replaced[own] = relay(tensor, self.feeds[site].shaped_as(tensor, self.rows))
            elif tensor.requires_grad and torch.is_grad_enabled():
                replaced[own] = relay(tensor, tensor, partial(self._keep_gradient, site, path))
        return replaced

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy that later writes cannot reach. One tensor passes several sites, and is kept once."""
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        copy = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        earlier = self._kept.setdefault((copy.shape, float(copy.sum())), copy)
        alike = (earlier.dtype, earlier.device) == (copy.dtype, copy.device)
        return earlier if earlier is copy or (alike and torch.equal(earlier, copy)) else copy

    def points(self, gradient_scale: float = 1, usual_gradient: float = 0) -> list[Point]:
        """In the candidate's order of execution. Call once: it frees the pieces as it joins them."""
        targets: dict[tuple[int, ...], Target] = {}
        self._kept.clear()

        def target(pieces: list[Tensor], scale: float = 1, usual: float = 0) -> Target:
            key = tuple(map(id, pieces))
            if key not in targets:
                whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                targets[key] = Target(whole if scale == 1 else whole * scale, usual)
            return targets[key]

        points = []
        for key in [key for key, pieces in self._pieces.items() if len(pieces) == max(self.passes, 1)]:
            site, path, own, form = key
            value = target(self._pieces.pop(key))
            point = Point(site, (path, own), form, value, self.feeds.get(site, value))
            if (site, path) in self.gradients:
                gradient = target([self.gradients[site, path]], gradient_scale, usual_gradient)
                point.gradient = Point(site, point.paths, form, gradient, gradient, is_gradient=True)
            points.append(point)
        order = {site: index for index, site in enumerate(self.forms)}
        return sorted(points, key=lambda point: order[point.site])

    def _keep_gradient(self, site: Site, path: str, gradient: Tensor) -> Tensor:
        self.gradients[site, path] = self.keep(gradient)
        return gradient


class Trial(Tracer):
    """Measures a model at each point. In isolation it goes on from the truth there, forward and backward."""

    def __init__(self, points: Iterable[Point], is_reference: bool, isolated: bool) -> None:
        super().__init__()
        self.side, self.isolated = int(is_reference), isolated
        self.points: defaultdict[Site, list[Point]] = defaultdict(list)
        for point in points:
            self.points[point.site].append(point)
        self.errors: dict[Point, Tensor] = {}
        self.problems: dict[Point, str] = {}
        self.flips: Counter[Call] = Counter()

    def visit(self, site: Site, leaves: Leaves) -> Leaves:
        replaced = {}
        for point in self.points.get(site, ()):
            path = point.paths[self.side]
            if path not in leaves:
                continue
            tensor, on_gradient = leaves[path], None
            whole = tensor if site == RESULT or self.tokens else broadcast(tensor, point.form)
            if whole is not tensor and point.target.truth.view(len(whole), -1).diff(dim=0).any():
                whole = tensor  # the truth is not one table for the whole batch
            if not self.measure(point, whole, self.rows):
                continue
            if point.gradient is not None:
                on_gradient = partial(self._gradient, point.gradient)
                if self.isolated and not site.entering and not tensor.requires_grad:
                    tensor = tensor.detach().requires_grad_()  # so that only this module misses its gradient
            if self.isolated:
                truth = point.feed.shaped_as(whole, self.rows)
                replaced[path] = relay(tensor, truth if whole is tensor else truth[:1], on_gradient)
            elif on_gradient is not None:
                replaced[path] = relay(tensor, tensor, on_gradient)
        return replaced

    def measure(self, point: Point, tensor: Tensor, rows: Rows = slice(None)) -> bool:
        """False if the shapes cannot be matched."""
        if not (form := self.form(tensor)).matches(point.form):
            self.problems[point] = f"shapes cannot be matched: {form} against the reference's {point.form}"
            return False
        if point not in self.errors:
            self.errors[point] = torch.full((len(point.target.truth),), UNSEEN, dtype=torch.float32)
        # A preempted request computes a row twice.
        self.errors[point][rows] = torch.maximum(self.errors[point][rows], point.target.errors(tensor, rows))
        return True

    def _gradient(self, point: Point, gradient: Tensor) -> Tensor:
        self.measure(point, gradient)
        return point.feed.shaped_as(gradient).clone() if self.isolated else gradient
