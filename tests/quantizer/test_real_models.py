"""Real models from the Hub, and the package as users install it."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from quantizer import Options, dequantize, quantize, verify

pytestmark = pytest.mark.slow
SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[2]


def answer(folder, dtype="float32"):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=9, do_sample=False)[0])


@pytest.mark.parametrize(("scheme", "limit"), [("mxfp4_16", 0.0042), ("mxfp4", 0.0129)])
def test_smollm2(tmp_path, out, scheme, limit):
    report = quantize(SMOLLM2, scheme, out, options=Options(set={"attention": "same"}, importance="off"))
    assert report.relative_mse <= limit and verify(out, SMOLLM2).problems == ()
    assert "Paris" in (answer(out, "bfloat16") if scheme == "mxfp4" else answer(dequantize(out, tmp_path / "plain")))


@pytest.mark.sweep
def test_granite(tmp_path, out):
    quantize(GRANITE, "mxfp4_16", out)
    assert verify(out).ok and "Paris" in answer(dequantize(out, tmp_path / "plain"))


@pytest.mark.parametrize("how", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_an_installed_copy_runs_outside_the_checkout(dense, tmp_path, out, how):
    def run(*command):
        subprocess.run(list(map(str, command)), cwd=tmp_path, check=True)

    target = f"git+{ROOT.as_uri()}"
    if how == "wheel":
        run(sys.executable, "-m", "build", "--installer", "uv", "--outdir", "dist", ROOT)
        (target,) = tmp_path.glob("dist/*.whl")
    # The dependencies are borrowed from this environment, but not its editable nibblewise.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", "env", "--no-deps", target)
    run("env/bin/quantize", "--model", dense, "--scheme", "mix_2l", "--output", out)
    run("env/bin/quantize", "verify", out)
    run(
        "env/bin/python",
        "-c",
        "import quantizer.calibration as c, os; assert '/env/' in c.__file__ and os.listdir(c.__path__[0] + '/sample')",
    )
    assert verify(out, dense).ok
    carried = {Path(name).name for name in zipfile.ZipFile(next(out.glob("kernels/*.whl"))).namelist()}
    assert carried > {path.name for path in (ROOT / "schemes").rglob("*.cu*")} > {"gemm_decode.cu"}
