"""The baseline: stock SAM ViT-H, DINOv2 ViT-L and SAM's decoder, in 16 bits and compiled.

It has the sizes and the allocator settings of our model, and random weights. It leaves out the
aggregator, the geometry heads and the interpreter's geometry layer, and its decoder makes masks.
"""

import timm
import torch
import torch.nn.functional as F
from segment_anything.modeling import (
    ImageEncoderViT,
    MaskDecoder,
    PromptEncoder,
    TwoWayTransformer,
)

from detany3d.models.detany3d.config import SAM_PATCH, UNITS, WINDOW
from detany3d.models.stages import PROMPTS_PER_BATCH
from detany3d.runtimes import heap


class Stock:
    def __init__(self, config, device):
        heap.keep_freed_memory(large=True)
        self.device, self.side = device, config.image_size
        self.dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
        sam, dino, width = config.sam, config.dino, config.interpreter_width
        per_unit = sam.depth // UNITS
        with device:
            self.sam = ImageEncoderViT(
                self.side, SAM_PATCH, 3, sam.width, sam.depth, sam.heads, out_chans=width,
                use_rel_pos=True, window_size=WINDOW,
                global_attn_indexes=range(per_unit - 1, sam.depth, per_unit),
            )  # fmt: skip
            self.dino = timm.create_model(
                "vit_large_patch14_dinov2", dynamic_img_size=True,
                embed_dim=dino.width, depth=dino.depth, num_heads=dino.heads,
            )  # fmt: skip
            self.prompts = PromptEncoder(width, (config.grid,) * 2, (self.side,) * 2, 16)
            two_way = TwoWayTransformer(2, width, 8, 8 * width)
            self.decoder = MaskDecoder(transformer_dim=width, transformer=two_way)
        for part in (self.sam, self.dino, self.decoder):
            part.eval().to(self.dtype)
        for part in (*self.sam.blocks, *self.dino.blocks, self.decoder):
            part.compile(dynamic=False)
        torch._dynamo.config.recompile_limit = 64

    def encode(self, images, cameras):
        planes = images.permute(0, 3, 1, 2).to(self.dtype)
        self.dino.forward_features(planes)
        border = 0, self.side - planes.shape[3], 0, self.side - planes.shape[2]
        return self.sam(F.pad(planes, border))

    def interpret(self, embedding, boxes):
        code = self.prompts.get_dense_pe().to(self.dtype)
        boxes = torch.tensor(boxes, dtype=torch.float32, device=self.device)
        for part in boxes.split(PROMPTS_PER_BATCH[self.device.type]):
            sparse, dense = (x.to(self.dtype) for x in self.prompts(None, part, None))
            self.decoder(embedding, code, sparse, dense, multimask_output=True)[1].cpu()
