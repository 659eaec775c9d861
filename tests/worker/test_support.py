import sys
from types import SimpleNamespace as Bag

import persist3_vllm
import pytest
from persist3_vllm.support import Unsupported, check_config, check_version, read_secret


@pytest.mark.parametrize("version", ["0.32.0", "0.32.0+cpu", "0.34.1rc2.dev5", "0.36.2"])
def test_supported_versions_start(version):
    assert check_version(version) is None


@pytest.mark.parametrize("name", ["Worker", "Middleware"])
@pytest.mark.parametrize("version", ["0.31.9", "0.37.0", "0.4.0", "1.33.0", "dev"])
def test_another_version_stops_before_any_import_from_it(monkeypatch, name, version):
    monkeypatch.setitem(sys.modules, "vllm", Bag(__version__=version))
    with pytest.raises(Unsupported, match=f"supports vLLM 0.32 to 0.36, and this is {version}"):
        getattr(persist3_vllm, name)


@pytest.mark.parametrize("secret", [None, "", " " * 20, "short"])
def test_a_missing_or_weak_secret_stops(secret):
    with pytest.raises(Unsupported, match="PERSIST3_WORKER_SECRET"):
        read_secret({} if secret is None else {"PERSIST3_WORKER_SECRET": secret})


def test_a_secret_from_a_file_loses_its_newline():
    assert read_secret({"PERSIST3_WORKER_SECRET": "x" * 16 + "\n"}) == b"x" * 16


@pytest.mark.parametrize(
    ("section", "field", "value", "named"),
    [
        ("model_config", "runner_type", "pooling", "--runner"),
        ("model_config", "is_encoder_decoder", True, "encoder-decoder"),
        ("model_config", "is_diffusion", True, "diffusion"),
        (None, "speculative_config", Bag(enable_adaptive_verification=True), "adaptive verif"),
        ("cache_config", "kv_sharing_fast_prefill", True, "--kv-sharing-fast-prefill"),
        ("parallel_config", "pipeline_parallel_size", 2, "--pipeline-parallel-size"),
        ("parallel_config", "prefill_context_parallel_size", 2, "--prefill-context"),
        ("parallel_config", "use_ubatching", True, "--enable-dbo"),
        ("parallel_config", "use_sequence_parallel_moe", True, "--enable-expert-parallel"),
    ],
)
def test_an_unsupported_mode_is_named(section, field, value, named):
    config = Bag(
        model_config=Bag(runner_type="generate", is_encoder_decoder=False, is_diffusion=False),
        speculative_config=Bag(method="ngram"),
        cache_config=Bag(kv_sharing_fast_prefill=False),
        parallel_config=Bag(
            pipeline_parallel_size=1,
            prefill_context_parallel_size=1,
            use_ubatching=False,
            use_sequence_parallel_moe=False,
        ),
    )
    check_config(config)
    setattr(getattr(config, section) if section else config, field, value)
    with pytest.raises(Unsupported, match=named):
        check_config(config)
