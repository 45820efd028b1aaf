"""The heads that read the interpreter's tokens: three box hypotheses, and masks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detany3d.models.detany3d.config import HYPOTHESES, YAW_BINS
from detany3d.models.detany3d.layers import Factor, Foldable, LayerNorm

# The rows of the interpreter's learned tokens. The boxes' are the last, and count from the end.
MASK_SCORE_ROW, BOX_SCORE_ROW, MASK_ROWS, BOX2D_ROWS, BOX3D_ROWS = 0, 1, 2, -6, -3
_LEARNED_ROWS = 12
_STACKS = ("weights0", "biases0", "weights1", "biases1", "weights2", "biases2")


def rows_for_heads(tokens: Tensor, masks: bool) -> Tensor:
    """Drop the rows of (P, T, C) that no head will read."""
    learned = tokens[:, :_LEARNED_ROWS]
    return learned if masks else torch.cat([learned[:, :MASK_ROWS], learned[:, BOX2D_ROWS:]], dim=1)


class Hypotheses(NamedTuple):
    """The raw outputs for P prompts. Each field is (P, 3, ...), a row per hypothesis."""

    box2d: Tensor
    """The projected 3D centre, the 2D box's centre and its size, as fractions of the input."""
    depth: Tensor
    """The log of z, and the log of its uncertainty."""
    dims: Tensor
    """The logs of width, height and length."""
    alpha: Tensor
    """Twelve logits for the viewing angle's bin, then twelve residuals in radians."""
    rot6d: Tensor
    """Two vectors that become the first two rows of the rotation."""
    scores: Tensor
    """The predicted 3D IoU."""


class Head(nn.Module):
    """Three linear layers with ReLUs between them."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Factor(width, n) for n in (width, width, outputs))

    def forward(self, x: Tensor) -> Tensor:
        first, second, last = self.layers
        return last(second(first(x).relu()).relu())


class HeadPerRow(nn.ModuleDict):
    """A head of its own for each of some consecutive tokens."""

    def __init__(self, width: int, outputs: int, rows: range = range(HYPOTHESES)) -> None:
        super().__init__({str(row): Head(width, outputs) for row in rows})

    def forward(self, tokens: Tensor) -> Tensor:
        """(P, T, C) -> (P, rows, outputs)."""
        return torch.stack([head(tokens[:, int(row)]) for row, head in self.items()], dim=1)


class BoxHeads(Foldable):
    """Tokens (P, T, C) -> `Hypotheses`. Its sixteen heads run as one stack of products."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.box2d = HeadPerRow(width, 6)
        self.depth = HeadPerRow(width, 2)
        self.dims = HeadPerRow(width, 3)
        self.alpha = HeadPerRow(width, 2 * YAW_BINS)
        self.rot6d = HeadPerRow(width, 6)
        self.scores = Head(width, HYPOTHESES)
        for name in _STACKS:
            self.register_buffer(name, None, persistent=False)

    def fold(self) -> None:
        for name, stack in zip(_STACKS, self._stack(), strict=True):
            setattr(self, name, stack)

    def forward(self, tokens: Tensor) -> Hypotheses:
        flat, solid = tokens[:, BOX2D_ROWS:BOX3D_ROWS], tokens[:, BOX3D_ROWS:]
        score = tokens[:, BOX_SCORE_ROW : BOX_SCORE_ROW + 1]
        x = torch.cat([flat, solid, solid, solid, solid, score], dim=1).transpose(0, 1)
        folded = [getattr(self, name) for name in _STACKS]
        stacks = self._stack() if folded[0] is None else folded
        for depth, (weights, biases) in enumerate(zip(stacks[::2], stacks[1::2], strict=True)):
            x = torch.baddbmm(biases, x.relu() if depth else x, weights)
        box2d, distance, dims, alpha, rot6d, scores = x.transpose(0, 1).split(HYPOTHESES, dim=1)
        return Hypotheses(
            box2d=box2d[..., :6].sigmoid(),
            depth=distance[..., :2],
            dims=dims[..., :3],
            alpha=alpha,
            rot6d=rot6d[..., :6],
            scores=scores[:, 0, :HYPOTHESES].sigmoid(),
        )

    def _stack(self) -> list[Tensor]:
        """Per layer, the weights (heads, C, outputs) and the biases (heads, 1, outputs)."""
        stacks = []
        for layers in zip(*(m.layers for m in self.modules() if isinstance(m, Head)), strict=True):
            widest = max(layer.out_features for layer in layers)
            for tables in ([x.weight.T for x in layers], [x.bias[None] for x in layers]):
                stacks.append(torch.stack([F.pad(x, (0, widest - x.shape[1])) for x in tables]))
        return stacks


class MaskHeads(nn.Module):
    """SAM's three candidate masks. They are unrelated to the three box hypotheses."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up1 = nn.ConvTranspose2d(width, width // 4, 2, 2)
        self.norm = LayerNorm(width // 4, eps=1e-6)
        self.up2 = nn.ConvTranspose2d(width // 4, width // 8, 2, 2)
        self.filters = HeadPerRow(width, width // 8, rows=range(1, 4))
        self.scores = Head(width, 4)

    def forward(self, tokens: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and image (P, grid, grid, C) -> logits (P, 3, 4 grid, 4 grid), scores (P, 3)."""
        x = self.up1(image.float().permute(0, 3, 1, 2))
        x = F.gelu(self.norm(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        filters = self.filters(tokens[:, MASK_ROWS:])
        logits = torch.einsum("pmc,pcyx->pmyx", filters, F.gelu(self.up2(x)))
        return logits, self.scores(tokens[:, MASK_SCORE_ROW])[:, 1:]
