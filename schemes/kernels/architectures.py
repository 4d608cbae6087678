"""What each GPU architecture can do. The kernels, the plug-in, --fit and docs/serving.md all follow this table."""

from typing import NamedTuple

_KIB = 1 << 10
_INTEGERS, _FP8 = ("int4", "int4_g64", "int4_g128", "int8"), ("fp8_block", "fp8_channel")


class Architecture(NamedTuple):
    name: str
    shared_memory: int  # for one program
    warp_size: int
    fp8: bool  # whether it has a matrix instruction for it
    fp4: bool = False
    # Whether a split-K program may read what another wrote in the same launch. CDNA 3's chiplets each have an L2.
    coherent: bool = True

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_tensor_memory(self) -> bool:
        return self.name in ("sm100", "sm103")

    def stock_schemes(self, layout: str) -> tuple[str, ...]:
        """Those that stock vLLM runs without emulation. On NVIDIA's cards, Marlin decodes what the card lacks."""
        fp8 = _FP8 if self.fp8 or not self.is_amd else ()
        if layout == "quark":
            return (*fp8[:1], *(("mxfp4",) if self.fp4 and self.is_amd else ()))
        return (*_INTEGERS, *fp8, *(() if self.is_amd else ("mxfp4", "nvfp4")))


ARCHITECTURES = {
    own.name: own
    for own in (
        Architecture("sm80", 163 * _KIB, 32, fp8=False),
        Architecture("sm86", 99 * _KIB, 32, fp8=False),
        Architecture("sm89", 99 * _KIB, 32, fp8=True),
        Architecture("sm90", 227 * _KIB, 32, fp8=True),
        Architecture("sm100", 227 * _KIB, 32, fp8=True, fp4=True),
        Architecture("sm120", 99 * _KIB, 32, fp8=True, fp4=True),
        Architecture("gfx90a", 64 * _KIB, 64, fp8=False),
        Architecture("gfx942", 64 * _KIB, 64, fp8=True, coherent=False),
        Architecture("gfx950", 160 * _KIB, 64, fp8=True, fp4=True, coherent=False),
        Architecture("gfx1100", 64 * _KIB, 32, fp8=False),
        Architecture("gfx1151", 64 * _KIB, 32, fp8=False),
        Architecture("gfx1201", 64 * _KIB, 32, fp8=True),
    )
}
_ALIKE = {"sm87": "sm80", "sm103": "sm100", "sm121": "sm120", "gfx1200": "gfx1201", "gfx1150": "gfx1151"}
_ALIKE |= dict.fromkeys(("gfx1101", "gfx1102"), "gfx1100")


def architecture_named(name: str) -> Architecture:
    """One that is not listed is trusted with the least."""
    least = Architecture(name, 64 * _KIB, 32, fp8=False, coherent=not name.startswith("gfx"))
    return ARCHITECTURES.get(_ALIKE.get(name, name), least)._replace(name=name)
