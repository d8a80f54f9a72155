"""Uploads, through the real client to a stand-in on loopback."""

from pathlib import Path

import pytest
import torch
from helpers import pairs, plain_model
from huggingface_hub import ModelCard

import luthier
from luthier import InputError
from luthier.errors import RunError

TOKEN = "hf_notARealToken"


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)


def assert_no_private_facts(files, tmp_path):
    for name, content in files.items():
        assert not [text for text in (str(tmp_path.parent), TOKEN, "what is 1") if text.encode() in content], name


def test_an_adapter_is_private_and_its_card_gives_nothing_away(train, hub, tiny, cli, tmp_path):
    hub.repositories["team/base"] = {path.name: path.read_bytes() for path in Path(tiny()).iterdir()}
    run = train(model="team/base", steps=2, eval_rows=6)
    status, out, error = cli("export", run.path, "--to", "hub", "--out", "me/tuned")
    assert (status, "me/tuned" in out, hub.private) == (0, True, {"me/tuned"}), error
    files = hub.repositories["me/tuned"]
    assert files["adapter_model.safetensors"] == (run.output / "adapter_model.safetensors").read_bytes()
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("team/base", "peft")
    assert all(fact in card.text for fact in ("pairs.jsonl", "rank 16", f"{run.result['after']['loss']:.3f}"[:3]))
    assert_no_private_facts(files, tmp_path)


def test_a_merged_model_can_be_public_and_loads_from_the_hub(train, hub, tiny, tmp_path):
    run, tokens = train(pairs(8), steps=2, lr=1e-2), torch.arange(30)[None]
    luthier.export(run.path, "hub", "me/whole", merge=True, public=True)
    assert not hub.private
    assert_no_private_facts(hub.repositories["me/whole"], tmp_path)
    expected = plain_model(tiny(), run.output)(tokens).logits
    torch.testing.assert_close(plain_model("me/whole")(tokens).logits, expected, rtol=0, atol=1e-4)


def test_a_checkpoint_is_uploaded_without_its_training_state(train, hub, tmp_path):
    run = train(steps=2, save_every=1)
    report = luthier.export(next((run.path / "checkpoints").iterdir()), "hub", "me/early")
    assert "local folder" in report["warnings"][0]
    assert set(hub.repositories["me/early"]) == {".gitattributes", "README.md", *(p.name for p in run.output.iterdir())}
    assert_no_private_facts(hub.repositories["me/early"], tmp_path)


def test_a_failed_upload_can_be_repeated_and_a_finished_one_is_kept(train, hub):
    run = train(steps=1)
    for hub.refuses in ("/repos/create", "/upload", "/commit/"):
        with pytest.raises(RunError, match="repeat the command"):
            luthier.export(run.path, "hub", "me/tuned")
        assert "README.md" not in hub.repositories.get("me/tuned", {})
    hub.refuses = None
    luthier.export(run.path, "hub", "me/tuned")
    assert "adapter_model.safetensors" in hub.repositories["me/tuned"]
    with pytest.raises(InputError, match="overwrites nothing"):
        luthier.export(run.path, "hub", "me/tuned")
    hub.repositories["me/open"] = {}
    with pytest.raises(InputError, match="is public"):
        luthier.export(run.path, "hub", "me/open")
