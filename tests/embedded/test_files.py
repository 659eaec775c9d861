import shutil

import huggingface_hub
import pytest

from service.backends.embedded import files
from service.errors import SetupError

NAME, REVISION = "someone/tiny", "0" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_model):
    """The real client for an empty cache, and a copy for a download. Gives the downloads."""
    home, downloads = tmp_path / "models--someone--tiny", []

    def snapshot_download(name, local_files_only, **patterns):
        if not local_files_only:
            downloads.append(home / "snapshots" / REVISION)
            shutil.copytree(tiny_model[0], downloads[-1], dirs_exist_ok=True)
            (home / "refs").mkdir(exist_ok=True)
            (home / "refs/main").write_text(REVISION)
        options = {"cache_dir": tmp_path, "local_files_only": True}
        return huggingface_hub.snapshot_download(name, **options, **patterns)

    monkeypatch.setattr(files, "snapshot_download", snapshot_download)
    return downloads


def test_the_first_start_says_that_it_downloads_and_the_next_needs_no_network(hub, load, caplog):
    load(NAME)
    load(NAME)
    assert len(hub) == caplog.text.count(f"Downloading the model {NAME}") == 1


@pytest.mark.parametrize("lost", ["model.safetensors", "chat_template.jinja", "tokenizer.json"])
def test_a_download_that_was_cut_short_is_finished(hub, load, lost):
    load(NAME)
    (hub[0] / lost).unlink()
    load(NAME)
    assert len(hub) == 2


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", "{", "config.json"),
        ("config.json", '{"model_type": "llama"}', "no num_hidden_layers"),
        ("tokenizer.json", "{}", "tokenizer"),
        ("model.safetensors", "", "weights"),
    ],
)
def test_a_damaged_file_is_named(tiny_model, tmp_path, load, file, content, cause):
    shutil.copytree(tiny_model[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(content)
    with pytest.raises(SetupError, match=cause):
        load(tmp_path)
