"""OWL-ViT and OWLv2, whose image features do not depend on the text."""

import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detany3d.geometry.rectangles import from_centres

_CAPTION = "a photo of a "  # as it was trained; a bare noun scores a third as much
_ARTICLE = re.compile(r"(?i)^(a photo of )?(an? |the )?")
_PHRASES_PER_BATCH = 64
_PHRASES_KEPT = 8192
_TILE_ASPECT, _MOST_TILES, _OVERLAP = 1.2, 4, 0.25
_EDGE = 0.02  # of a tile: a box this near to a cut may be only part of its object


class Owl:
    """A look holds `boxes`, and `keys` whose product with a phrase's code is the logit."""

    threshold = 0.25

    def __init__(self, network: Any, processor: Any) -> None:
        self.network, self._processor = network, processor
        self._towers = getattr(network, network.config.model_type)
        self._codes: OrderedDict[str, Tensor] = OrderedDict()

    def look(self, picture: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """The input is a square, so a long picture is also seen in tiles that keep its detail."""
        size = np.array(picture.shape[1::-1])
        found = []
        for low, high in _tiles(size):
            boxes, keys = self._look_once(picture[low[1] : high[1], low[0] : high[0]])
            cut = ((boxes[:, :2] < _EDGE) & (low > 0)) | (
                (boxes[:, 2:] > 1 - _EDGE) & (high < size)
            )
            whole = ~cut.any(axis=1)
            boxes = (boxes.reshape(-1, 2, 2) * (high - low) + low) / size
            found.append((boxes.reshape(-1, 4)[whole], keys[whole]))
        boxes, keys = (np.concatenate(parts) for parts in zip(*found, strict=True))
        return {"boxes": boxes, "keys": keys}

    def rate(
        self, look: dict[str, NDArray[Any]], phrases: Sequence[str]
    ) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Return the boxes (Q, 4) and their scores (Q, phrases), as one group."""
        codes = F.pad(self._codes_of(phrases), (0, 1), value=1.0)
        return [(look["boxes"], (torch.tensor(look["keys"]) @ codes.T).sigmoid().numpy())]

    def _look_once(self, picture: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any]]:
        network, head = self.network, self.network.class_head
        pixels = self._processor.image_processor(
            np.array(picture), input_data_format="channels_last", return_tensors="pt"
        ).pixel_values
        grid = network.image_embedder(pixels.to(network.device))[0]
        tokens = grid.flatten(1, 2)
        boxes = from_centres(network.box_predictor(tokens, grid)[0].cpu().numpy())
        if getattr(self._processor.image_processor, "do_pad", False):  # OWLv2 pads to a square
            boxes = boxes * max(picture.shape[:2]) / np.tile(picture.shape[1::-1], 2)
        keys = torch.cat([F.normalize(head.dense0(tokens), dim=2), head.logit_shift(tokens)], 2)
        return boxes, (keys * (F.elu(head.logit_scale(tokens)) + 1))[0].cpu().numpy()

    def _codes_of(self, phrases: Sequence[str]) -> Tensor:
        new = [phrase for phrase in dict.fromkeys(phrases) if phrase not in self._codes]
        for first in range(0, len(new), _PHRASES_PER_BATCH):
            batch = new[first : first + _PHRASES_PER_BATCH]
            self._codes.update(zip(batch, self._encode(batch), strict=True))
        for phrase in phrases:
            self._codes.move_to_end(phrase)
        while len(self._codes) > _PHRASES_KEPT:
            self._codes.popitem(last=False)
        return torch.stack([self._codes[phrase] for phrase in phrases])

    def _encode(self, phrases: list[str]) -> list[Tensor]:
        """A phrase past the text encoder's limit is the mean of its pieces."""
        tokenizer = self._processor.tokenizer
        room = self.network.config.text_config.max_position_embeddings - 2
        captions = [_CAPTION + _ARTICLE.sub("", phrase.strip()) for phrase in phrases]
        words = tokenizer(
            captions, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        pieces = [
            [ids[first : first + room] for first in range(0, len(ids), room)]
            for ids in words.input_ids
        ]
        rows = [
            torch.tensor([tokenizer.bos_token_id, *piece, tokenizer.eos_token_id])
            for one in pieces
            for piece in one
        ]
        # The encoder is causal and read at the end token, so padding needs no mask.
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.network.device)
        codes = self._towers.text_projection(self._towers.text_model(ids).pooler_output).cpu()
        parts = F.normalize(codes, dim=1).split([len(one) for one in pieces])
        return [F.normalize(part.sum(dim=0), dim=0) for part in parts]


def _tiles(size: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Return the corners of the whole picture, and then of overlapping tiles along it."""
    tiles, axis = [(0 * size, size)], size.argmax()
    count = min(math.ceil(size.max() / size.min() / _TILE_ASPECT - _OVERLAP), _MOST_TILES)
    length = round(size.max() / (count - (count - 1) * _OVERLAP))
    for start in np.linspace(0, size.max() - length, count if count > 1 else 0):
        low, high = 0 * size, size.copy()
        low[axis], high[axis] = round(start), round(start) + length
        tiles.append((low, high))
    return tiles
