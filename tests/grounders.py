"""Small grounders of each supported class, with random weights. Their matches mean nothing."""

import string

import torch
import transformers as hub

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def grounding_dino(folder):
    """Each letter is a token, and a caption holds 64. BERT's special ids are in their places."""
    words = [f"[unused{n}]" for n in range(1100)]
    special = {
        0: "[PAD]",
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
        1029: "?",
    }
    letters = string.ascii_lowercase + string.digits
    for index, word in (
        *special.items(),
        *enumerate([*letters, *(f"##{c}" for c in letters)], 200),
    ):
        words[index] = word
    torch.manual_seed(0)
    config = hub.GroundingDinoConfig(
        backbone_config=hub.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=4, out_indices=[2, 3, 4]
        ),
        text_config=hub.BertConfig(vocab_size=len(words), **LAYERS).to_dict(),
        d_model=32, num_queries=12, max_text_len=64, encoder_layers=1, decoder_layers=2,
        encoder_ffn_dim=32, decoder_ffn_dim=32,
        encoder_attention_heads=2, decoder_attention_heads=2,
    )  # fmt: skip
    network = hub.GroundingDinoForObjectDetection(config)
    network.model.decoder.layer_norm.weight.data *= 0.1  # or every score would be 0 or 1
    network.save_pretrained(folder)
    hub.GroundingDinoProcessor(
        hub.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 256}),
        hub.BertTokenizer(vocab={word: index for index, word in enumerate(words)}),
    ).save_pretrained(folder)
    return folder


def owl(folder, version):
    """`version` is OwlViT or Owlv2. Each letter is a token."""
    letters = string.ascii_lowercase + string.digits
    words = ["!", *letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    torch.manual_seed(0)
    config = getattr(hub, f"{version}Config")(
        text_config={**LAYERS, "vocab_size": len(words), "bos_token_id": 73, "eos_token_id": 74},
        vision_config={**LAYERS, "image_size": 64, "patch_size": 16},
        projection_dim=32,
    )
    network = getattr(hub, f"{version}ForObjectDetection")(config)
    for head in (network.box_head, network.class_head):
        for tensor in head.parameters():
            tensor.data.normal_(std=0.1)
    network.save_pretrained(folder)
    getattr(hub, f"{version}Processor")(
        getattr(hub, f"{version}ImageProcessor")(size={"height": 64, "width": 64}),
        hub.CLIPTokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[], pad_token="!"),
    ).save_pretrained(folder)
    return folder
