"""Comparisons with the outputs of the authors' release, at the kit's limits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from conformance import kit
from detany3d.geometry.camera import project
from detany3d.geometry.prompts import Prompts
from detany3d.models.detany3d import decoding
from detany3d.models.detany3d.frame import Frame
from detany3d.models.detany3d.geometry_heads import Geometry
from detany3d.models.detany3d.interpreter import Context

every_case = pytest.mark.parametrize("case", kit.CASES.values(), ids=kit.CASES)


def close(ours, theirs, limit, relative=False):
    ours = ours.cpu().numpy() if isinstance(ours, torch.Tensor) else ours
    np.testing.assert_allclose(ours, theirs, limit if relative else 0, 0 if relative else limit)


def tap(tensor):
    values = tensor.flatten()
    return values if len(values) <= 1024 else values[np.arange(1024) * 2654435761 % len(values)]


def check_boxes(found, case):
    golden, expected = kit.case_golden(case), case["expected"]
    size = case["image"]["width"], case["image"]["height"]
    distance = kit.case_boxes(case).distance
    close((found.center - golden["center"]) / distance[:, None], 0, 1e-4)
    close(found.size, golden["dims"][:, ::-1], 1e-4, relative=True)
    close(found.score, [one["score"] for one in expected["detections"]], 1e-4)
    # The pose is the release's, after the half turn that puts it upright and facing its yaw.
    signs = np.sign(np.sum(found.rotation * golden["omni3d_pose"], axis=1, keepdims=True))
    close(found.rotation * signs, golden["omni3d_pose"], 1e-4)
    close(np.linalg.det(found.rotation), 1, 1e-9)
    assert (found.rotation[:, 1, 1] >= 0).all()
    assert (np.cos(found.yaw - (golden["yaw"] - np.pi / 2)) >= 0).all()
    gaps = np.abs(found.corners[:, :, None] - golden["omni3d_corners"][:, None]).max(axis=3)
    close(gaps.min(axis=1) / distance[:, None], 0, 1e-4)

    pixel = 1e-4 * max(size)
    close(found.intrinsics, case["K"] or expected["pred_K"], pixel)
    centres = [one["center2d"] for one in expected["detections"]]
    close(project(found.intrinsics, found.center), centres, pixel)
    if "points" in case["prompts"][0]:
        boxes = [one["box2d"] for one in expected["detections"]]
        close(found.box2d, np.clip(boxes, 0, size * 2), pixel)


@torch.inference_mode()
def check_features(stages, features, case):
    """Check what the encoder made, and every raw output that follows from it."""
    golden, network = kit.case_golden(case), stages.network
    frame = Frame.of(case["image"]["width"], case["image"]["height"], 896)
    for name in ("camera_tokens", "metric_tokens", "depth_latents"):
        close(tap(features[name]), golden[f"tap.{name}"], 2e-3)
    neck = features["image"] - network.interpreter.prompt_encoder.no_mask
    close(tap(neck), golden["tap.neck"], 2e-3)
    close(tap(features["guided"] - features["image"]), golden["tap.geometry_bias"], 2e-3)
    close(features["predicted_intrinsics"][0], golden["pred_K_net"], 896e-4)
    close(features["intrinsics"][0], golden["K_net"], 896e-4)
    geometry = Geometry(*(features[name] for name in Geometry._fields))
    depth = network.depth_map(geometry, *frame.crop[::-1])
    close(depth[0, 3::7, 3::7], golden["depth_map"], 1e-3, relative=True)

    prompts = Prompts.parse(**kit.case_prompts(case))
    rows = range(len(prompts))
    table = np.concatenate([stages.hypotheses(features, frame, prompts[i : i + 1]) for i in rows])
    raw = decoding.fields(np.concatenate(table))
    for name in ("box2d", "depth", "dims", "alpha", "rot6d"):
        close(raw[name], np.concatenate(golden[f"raw_{name}"]), 1e-4)
    close(table[..., -1], golden["scores"], 1e-4)
    close(table[..., -1].argmax(1), golden["best"], 0)
    best = decoding.fields(table[rows, golden["best"]])
    matrix = features["intrinsics"][0].double().cpu().numpy()
    yaw = decoding.release_yaw(best["alpha"], best["box2d"][:, 2] * 896, matrix)
    close(np.angle(np.exp(1j * (yaw - golden["yaw"]))), 0, 1e-4)

    xy, kinds = frame.prompts(prompts)
    _, logits, scores = network.interpreter.with_masks(
        Context(*(features[name] for name in Context._fields)),
        torch.tensor(xy, dtype=torch.float32, device=stages.device),
        torch.tensor(kinds, device=stages.device),
    )
    close(scores, golden["mask_scores"], 1e-4)
    full = F.interpolate(logits, 896, mode="bilinear")
    close(full[..., 13 : frame.crop[1] : 28, 13 : frame.crop[0] : 28], golden["mask_logits"], 1e-3)


def check_sixteen_bits(detector, case, limit=1):
    """`limit` is in percent and in degrees."""
    found = detector.detect(kit.case_image(case), intrinsics=case["K"], **kit.case_prompts(case))
    worst = {name: x.max() for name, x in kit.errors(found, kit.case_boxes(case)).items()}
    assert worst["centre"] < limit / 100
    assert worst["size"] < limit / 100
    assert worst["degrees"] < limit
    assert worst["score"] < limit / 100
