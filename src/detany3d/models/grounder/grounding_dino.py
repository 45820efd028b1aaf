"""Grounding DINO, which reads the picture and the text together."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detany3d.geometry.rectangles import from_centres


class GroundingDino:
    """A look is only the picture. Phrases go in as many captions as their tokens need."""

    threshold = 0.37

    def __init__(self, network: Any, processor: Any) -> None:
        self.network, self._processor = network, processor

    def look(self, picture: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """Nothing can be done before the text is known."""
        return {"picture": picture}

    def rate(
        self, look: dict[str, NDArray[Any]], phrases: Sequence[str]
    ) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Return a group per caption: boxes (Q, 4), and scores (Q, its phrases).

        A phrase's score is that of the best of its own tokens, so no label is pieced together.
        """
        device = self.network.device
        image = self._processor.image_processor(
            np.array(look["picture"]), input_data_format="channels_last", return_tensors="pt"
        ).to(device)
        groups = []
        for ids, spans in self._captions(phrases):
            out = self.network(**image, input_ids=torch.tensor([ids], device=device))
            logits = torch.stack([out.logits[0, :, span].amax(dim=1) for span in spans], dim=1)
            boxes = from_centres(out.pred_boxes[0].cpu().numpy())
            groups.append((boxes, logits.sigmoid().cpu().numpy()))
        return groups

    def _captions(self, phrases: Sequence[str]) -> Iterator[tuple[list[int], list[slice]]]:
        """Yield the tokens of "car. taxi." and where each phrase lies in them."""
        tokenizer, limit = self._processor.tokenizer, self.network.config.max_text_len
        stops = tokenizer.convert_tokens_to_ids([".", "?"])  # the model splits phrases at these
        words = tokenizer(
            list(phrases), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        ids: list[int] = [tokenizer.cls_token_id]
        spans: list[slice] = []
        for tokens in words.input_ids:
            tokens = [t for t in tokens if t not in stops][: limit - 3] or [tokenizer.unk_token_id]
            if len(ids) + len(tokens) + 2 > limit:
                yield [*ids, tokenizer.sep_token_id], spans
                ids, spans = ids[:1], []
            spans.append(slice(len(ids), len(ids) + len(tokens)))
            ids += [*tokens, stops[0]]
        yield [*ids, tokenizer.sep_token_id], spans
