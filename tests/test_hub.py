"""The code that fetches the released file, on a small hub file and on local stand-ins."""

import hashlib
from dataclasses import replace

import huggingface_hub
import pytest

from detany3d import Detector
from detany3d.errors import DownloadError
from detany3d.io.hub import HubFile, fetch
from detany3d.models import catalogue

SMALL = HubFile(
    "facebook/sam-vit-base",
    "preprocessor_config.json",
    "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "225545a743c654e3c495ec6f545a0eaba57c8ba3fbbd8483b3cb1c0fc58db517",
    "Apache-2.0",
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.mark.hub
def test_a_file_is_fetched_checked_and_its_licence_stated_once(caplog, tmp_path):
    path = fetch(SMALL)
    assert path.is_relative_to(tmp_path)
    assert b"SamImageProcessor" in fetch(SMALL).read_bytes()
    assert caplog.text.count("Apache-2.0") == 1

    path.write_bytes(path.read_bytes().replace(b"1024", b"2048"))
    with pytest.raises(DownloadError, match="SHA-256"):
        fetch(SMALL)


@pytest.mark.hub
def test_a_wrong_hash_is_refused():
    with pytest.raises(DownloadError, match=f"SHA-256 {SMALL.sha256}, not 000"):
        fetch(replace(SMALL, sha256="0" * 64))


def test_the_default_model_is_the_pinned_file(tiny, detector, monkeypatch, caplog):
    asked = []

    def download(*names, revision):
        asked.append((*names, revision))
        return tiny

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(DownloadError, match="not cd5f737ddbf3ceb64f96"):
        Detector.load()
    assert asked == [
        ("LibreYOLO/LibreDetAny3D", "detany3d.pth", "eeb89d1b1d37ec5a361b1ec79b26ea0620d9f4c3")
    ]
    digest = hashlib.sha256(tiny.read_bytes()).hexdigest()
    monkeypatch.setattr(catalogue, "RELEASED_FILE", replace(catalogue.RELEASED_FILE, sha256=digest))
    assert Detector.load().model == detector.model
    assert "CC BY-NC 4.0" in caplog.text


def test_a_failed_download_names_the_ways_forward(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match=r"cannot download LibreYOLO.*local file.*--model lift"):
        Detector.load()
