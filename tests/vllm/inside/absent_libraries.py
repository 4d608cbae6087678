"""Lets vLLM build, on a CPU, the models that only a GPU can run. Nothing here computes anything."""

import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

import torch

ABSENT = ("cutlass", "cuda", "quack", "flashinfer", "tilelang", "aiter")


class Finder:
    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def install():
    from vllm.platforms.cpu import CpuPlatform

    importlib.import_module("tvm_ffi")  # It would take the stand-in for CUDA for the real one.
    sys.meta_path.append(Finder())
    torch.cuda.Event = torch.cuda.Stream = MagicMock
    CpuPlatform.check_and_update_config = staticmethod(lambda config: None)
    accept_sparse_attention()
    if os.environ.get("MODEL_TYPE") == "deepseek_v4":
        _name_deepseek_v4_tensors_as_on_a_gpu()
    if os.environ.get("MODEL_TYPE", "").startswith("qwen4_exp"):
        _build_qwen4_exp(os.environ.get("MODEL_CLASSES") or "nvidia")
    elif classes := os.environ.get("MODEL_CLASSES"):
        _choose_classes(*classes.split("."))


def _build_qwen4_exp(maker):
    """Its attention insists on FlashAttention."""
    torch.cuda.get_device_properties = lambda *_: MagicMock(gcnArchName="gfx942")
    package = importlib.import_module("vllm.models.qwen4_exp")
    model, attention = (importlib.import_module(f"{package.__name__}.{maker}.{file}") for file in ("model", "qsa"))
    vars(package).update({key: value for key, value in vars(model).items() if key in package.__all__})
    attention.is_flash_attn_varlen_func_available = lambda: True


def _choose_classes(name, maker):
    """These models have classes of their own for each maker's cards, with loaders of their own."""
    from vllm.config import EngramConfig, VllmConfig
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.triton_utils import tl
    from vllm.v1.worker.workspace import init_workspace_manager

    torch.cuda.get_device_properties = lambda *_: MagicMock(gcnArchName="gfx942")
    torch.accelerator.empty_cache = torch.accelerator.current_device_index = lambda: None
    init_workspace_manager(torch.device("cpu"))
    tl.extra = MagicMock()
    if name.startswith(("deepseek_v4", "step5")):
        CpuPlatform.get_device_capability = staticmethod(lambda *_, **__: DeviceCapability(9, 0))
        VllmConfig._validate_v1_model_runner = lambda _: (
            None
        )  # It refuses the draft, which only the GPU's runner can run.
    EngramConfig.get_parallel_size = lambda *_: 1  # The one process's group is widened later.
    package = importlib.import_module(f"vllm.models.{name}")
    files = {"deepseek_v4": ("model", "dspark"), "deepseek_v41": ("vl_model", "dspark")}.get(name, ("model", "mtp"))
    for module in (importlib.import_module(f"{package.__name__}.{maker}.{file}") for file in files):
        vars(package).update({key: value for key, value in vars(module).items() if key in package.__all__})
    if name == "deepseek_v32":
        package.GlmMoeDsaForCausalLM = package.DeepseekV32ForCausalLM


def _name_deepseek_v4_tensors_as_on_a_gpu():
    """vLLM's CPU class renames every `weight_scale`, which its classes for NVIDIA and AMD do not."""
    from vllm.models.deepseek_v4.cpu import model as on_cpu
    from vllm.models.deepseek_v4.nvidia.model import _make_deepseek_v4_weights_mapper as mapper

    on_cpu.DeepseekV4ForCausalLM.hf_to_vllm_mapper = mapper("fp4")


def accept_sparse_attention():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

    choose = CpuPlatform.get_attn_backend_cls
    CPUMLAImpl.is_sparse = True
    CpuPlatform.get_attn_backend_cls = staticmethod(
        lambda backend, attn_selector_config, **more: choose(
            backend, attn_selector_config._replace(use_sparse=False), **more
        )
    )
