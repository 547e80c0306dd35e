"""Each part of compat.py works, and has a test that fails once the part is no longer needed."""

import inspect
import math
import tomllib
from pathlib import Path

import pytest
import scipy
import torch
import transformers as hf
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import fsdp_utils
from packaging.requirements import Requirement
from packaging.version import Version
from safetensors.torch import load_file
from transformers.masking_utils import create_bidirectional_mask

from hf_cflat import CFlatTurboConfig, compat
from tests import tiny

pytestmark = pytest.mark.oldest
PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
REQUIREMENTS = {r.name: r.specifier for r in map(Requirement, PYPROJECT["project"]["dependencies"])}
INSTALLED = {package.__name__: Version(package.__version__) for package in (scipy, torch, hf)}


def has_flat_dinov2_attention():
    return compat.get_qkv_projections(tiny.make_network("dinov2").dinov2.encoder.layer[0].attention) is not None


def loads_optimizer_without_cpu_index():
    source = inspect.getsource(hf.Trainer._load_optimizer_and_scheduler)
    return 'self.args.device if self.args.world_size > 1 else "cpu"' not in source


FEATURES = {
    "remove_cpu_device_index": ("transformers", "5.18", loads_optimizer_without_cpu_index),
    "get_eigsh_seed_options": ("scipy", "1.17", lambda: "rng" in compat.get_eigsh_seed_options(None)),
    "activation_checkpointing": ("transformers", "5.23", lambda: compat.HAS_ACTIVATION_CHECKPOINTING),
    "loss_is_scaled_for_ga": ("transformers", "5.19", lambda: hasattr(hf.Trainer, "loss_is_scaled_for_ga")),
    "get_qkv_projections": ("transformers", "5.18", has_flat_dinov2_attention),
    "flatten_attention": ("transformers", "5.18", has_flat_dinov2_attention),
    "get_cpu_capabilities": ("torch", "2.11", lambda: hasattr(torch.cpu, "get_capabilities")),
    "disable_tf32": ("torch", "2.9", lambda: hasattr(torch.backends.cudnn, "conv")),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_fallback_is_needed_for_the_lower_bound(feature):
    package, first_version, is_available = FEATURES[feature]
    lower_bound = next(specifier.version for specifier in REQUIREMENTS[package] if specifier.operator == ">=")
    assert Version(lower_bound) < Version(first_version), f"Remove the fallback for {feature}."
    assert is_available() == (Version(INSTALLED[package].base_version) >= Version(first_version))


def test_timm_processor_config_is_needed_for_the_lower_bound():
    assert REQUIREMENTS["transformers"].contains("5.26"), "Remove get_timm_processor_config."


def test_upper_bounds_are_major_versions():
    specifiers = [specifier for requirement in REQUIREMENTS.values() for specifier in requirement]
    assert all(s.operator == ">=" or (s.operator == "<" and s.version.isdecimal()) for s in specifiers)


def test_activation_checkpointing_is_a_flag_and_sets_the_older_field(tmp_path):
    flags = ["--output_dir", str(tmp_path), "--activation_checkpointing"]
    flags += ["--activation_checkpointing_kwargs", '{"use_reentrant": false}']
    (args,) = hf.HfArgumentParser(CFlatTurboConfig).parse_args_into_dataclasses(flags)
    assert args.activation_checkpointing is args.gradient_checkpointing is True
    assert args.activation_checkpointing_kwargs == args.gradient_checkpointing_kwargs == {"use_reentrant": False}
    assert CFlatTurboConfig(str(tmp_path)).activation_checkpointing is False
    model = tiny.make_network()
    compat.enable_activation_checkpointing(model)
    assert model.vit.layers[0].gradient_checkpointing or model.vit.layers[0].activation_checkpointing


def test_cpu_capabilities_agree_with_the_kernel():
    cpu_info = Path("/proc/cpuinfo")
    if not cpu_info.exists() or "model name" not in cpu_info.read_text():
        pytest.skip("needs Linux on x86")
    capabilities = compat.get_cpu_capabilities()
    assert ("AMD" in capabilities["cpu_name"]) == ("AuthenticAMD" in cpu_info.read_text())
    assert capabilities["avx512_bf16"] == ("avx512_bf16" in cpu_info.read_text())


def test_disable_tf32_restores_the_setting():
    def allows_tf32():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    with compat.disable_tf32():
        assert not allows_tf32()
    assert allows_tf32()


def test_upstream_requests_hub_kernels_by_default(checkpoints, monkeypatch):
    requests = []
    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", lambda _, value, *a, **k: requests.append(bool(value)))
    hf.ViTForImageClassification.from_pretrained(checkpoints["vit"], **compat.NO_HUB_KERNELS)
    assert not any(requests)
    hf.ViTForImageClassification.from_pretrained(checkpoints["vit"])
    assert any(requests) or INSTALLED["transformers"] < Version("5.27"), "Remove NO_HUB_KERNELS."


def test_upstream_saves_legacy_weight_names(tmp_path):
    model = tiny.make_network()
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() != model.state_dict().keys(), "Remove keep_weight_names."
    with compat.keep_weight_names(model):
        model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()


@pytest.fixture
def make_accelerator(tmp_path):
    def make_accelerator(bf16=False):
        hf.TrainingArguments(str(tmp_path), use_cpu=True)  # Resets Accelerate's global state.
        return Accelerator(cpu=True, mixed_precision="bf16" if bf16 else "no")

    yield make_accelerator
    hf.TrainingArguments(str(tmp_path), use_cpu=True)


def test_accelerate_prepares_a_model_only_once(make_accelerator):
    model = make_accelerator().prepare(torch.nn.Linear(1, 1))
    accelerator = make_accelerator(bf16=True)
    assert "forward" not in vars(accelerator.prepare(model)), "Remove reset_accelerate_preparation."
    compat.reset_accelerate_preparation(model)
    assert "forward" in vars(accelerator.prepare(model))


def test_accelerate_misses_the_skip_of_a_fused_optimizer(make_accelerator):
    accelerator, weight = make_accelerator(), torch.nn.Parameter(torch.ones(1))
    accelerator.scaler = torch.amp.GradScaler("cpu")
    optimizer = accelerator.prepare(torch.optim.AdamW([weight], fused=True))
    accelerator.backward(weight.sum() * math.inf)
    optimizer.step()
    assert weight.item() == 1
    assert not optimizer.step_was_skipped, "Remove mark_step_skipped."
    compat.mark_step_skipped(optimizer)
    assert optimizer.step_was_skipped


def test_accelerate_shards_a_submodule_of_the_sharded_image_embeddings(make_accelerator, monkeypatch):
    accelerator, model, sharded_modules = make_accelerator(), tiny.make_network(), []
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    monkeypatch.setattr(accelerator.state, "fsdp_plugin", plugin, raising=False)
    monkeypatch.setattr(torch.distributed.fsdp, "fully_shard", lambda module, **_: sharded_modules.append(module))
    with compat.hide_image_embeddings(model):
        fsdp_utils.fsdp2_prepare_model(accelerator, model)
    embeddings = model.vit.embeddings
    assert embeddings in sharded_modules and embeddings.patch_embeddings not in sharded_modules
    fsdp_utils.fsdp2_prepare_model(accelerator, model)
    assert embeddings.patch_embeddings in sharded_modules, "Remove hide_image_embeddings."


def test_the_lower_bound_builds_an_attention_mask_in_a_capture_unless_it_is_hidden(monkeypatch):
    network = tiny.make_network()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)

    def create_mask():
        return create_bidirectional_mask(network.config, torch.zeros(2, 17, 16), None)

    with compat.hide_stream_capture():
        assert create_mask() is None
    lower_bound = next(specifier.version for specifier in REQUIREMENTS["transformers"] if specifier.operator == ">=")
    if INSTALLED["transformers"] == Version(lower_bound):
        assert create_mask() is not None, "Delete hide_stream_capture."
