"""Runs the kernels' launchers with every launch turned into a compilation for a GPU that need not be here."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from schemes import Scheme
from schemes.kernels import configs
from schemes.kernels.architectures import Architecture
from schemes.kernels.repack import Packed, prepare
from schemes.kernels.triton import launchers
from schemes.nn import Bank


def compile_instead(card: Architecture, on_compiled: Callable[[str, dict[str, Any], Any], None]) -> None:
    """For the whole process. `on_compiled` gets each kernel's name, its arguments and its binary."""
    target = GPUTarget(*(("hip", card.name) if card.is_amd else ("cuda", int(card.name[2:]))), card.warp_size)

    def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        arguments += (options.pop("PDL"),) if "PDL" in options else ()
        values = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        signature = {
            name: "i32" if name in constants or isinstance(value, int) else mangle_type(value)
            for name, value in values.items()
        }
        signature |= dict.fromkeys(constants, "constexpr")
        known = {p.name for p in kernel.params if not (p.do_not_specialize or p.do_not_specialize_on_alignment)}
        aligned = {
            (number,): [["tt.divisibility", 16]]
            for number, (name, kind) in enumerate(signature.items())
            if name in known and (kind.startswith("*") or (kind == "i32" and values[name] % 16 == 0))
        }
        source = ASTSource(kernel, signature, constants, aligned)
        on_compiled(kernel.__name__, values, triton.compile(source, target=target, options=options))

    JITFunction.run = run
    for module in (launchers, configs):
        vars(module).update(vendor=lambda _: "amd" if card.is_amd else "nvidia", architecture=lambda _: card)
    vars(launchers).update(
        has_pdl=lambda _: not card.is_amd and target.arch >= 90, has_wgmma=lambda _: target.arch == 90
    )
    configs.config_for.cache_clear()
    configs.gemv_config.cache_clear()


def prepared(scheme: Scheme | None, count: int, rows: int, columns: int, int8: bool = False) -> Packed:
    return prepare(scheme, Bank(scheme, count, (rows, columns), torch.bfloat16).staged, columns, int8)
