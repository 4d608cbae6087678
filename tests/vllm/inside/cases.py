"""Runs in vLLM's environment. Reads one case a line, and answers each from a fork, so that vLLM is imported once."""

import json
import os
import sys
import traceback
from pathlib import Path

import building


def log_probabilities(case):
    from vllm import LLM, SamplingParams, envs
    from vllm.lora.request import LoRARequest

    from schemes.kernels.hopper import runtime

    launched, launch = [], runtime.launch
    runtime.launch = lambda kernel, *rest: (launched.append(kernel.name), launch(kernel, *rest))
    if "SPOIL_KERNEL" in os.environ:
        from schemes.kernels.triton import launchers

        right = launchers.gemm
        launchers.gemm = lambda *arguments, **named: right(*arguments, **named).mul_(1.5)
    engine = LLM(**case["engine"])
    asked = SamplingParams(
        temperature=0, max_tokens=8, prompt_logprobs=0, logprobs=0, ignore_eos=True, detokenize=False
    )
    if path := os.environ.get("RELOAD_FROM"):
        engine.collective_rpc("reload_weights", kwargs={"weights_path": path})
    lora = LoRARequest("adapter", 1, os.environ["ADAPTER"]) if "ADAPTER" in os.environ else None
    (answer,) = engine.generate([{"prompt_token_ids": case["ids"]}], asked, use_tqdm=False, lora_request=lora)
    ids, entries = case["ids"] + list(answer.outputs[0].token_ids), answer.prompt_logprobs + answer.outputs[0].logprobs
    from schemes.kernels import configs

    result = {"ids": ids, "values": [entry[token].logprob for entry, token in zip(entries[1:], ids[1:], strict=True)]}
    engine.llm_engine.engine_core.shutdown()
    result["cuda_kernels"] = [launched.count(name) for name in ("gemm_decode", "gemm_prefill")]
    result["compile_factors"] = {key: value for key, value in envs.compile_factors().items() if "NIBBLEWISE" in key}
    return result | {"tuned": len(configs._tuned), "package": configs.__file__}


def answer(case):
    os.environ.update(case["environment"])
    log = os.open(case["log"], os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    try:
        tasks = {"log_probabilities": log_probabilities, "loading": building.loading, "memory": building.memory}
        result = tasks[case["task"]](case)
    except BaseException as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    Path(case["result"]).write_text(json.dumps(result))
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    from vllm import LLM  # noqa: F401

    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        from vllm.model_executor.models import registry

        # It inspects each model class in a new process, to keep CUDA out of this one. That takes 20 seconds.
        registry._run_in_subprocess = lambda inspect: inspect()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            answer(json.loads(line))
        os.waitpid(child, 0)
        print("answered", flush=True)
