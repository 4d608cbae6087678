"""Runs in vLLM's environment. Reads one case a line, and answers each from a fork, so that vLLM is imported once."""

import json
import os
import sys
import traceback
from pathlib import Path


def log_probabilities(case):
    from vllm import LLM, SamplingParams

    engine = LLM(**case["engine"])
    asked = SamplingParams(
        temperature=0, max_tokens=8, prompt_logprobs=0, logprobs=0, ignore_eos=True, detokenize=False
    )
    (answer,) = engine.generate([{"prompt_token_ids": case["ids"]}], asked, use_tqdm=False)
    ids, entries = case["ids"] + list(answer.outputs[0].token_ids), answer.prompt_logprobs + answer.outputs[0].logprobs
    from schemes._kernels import configs

    result = {"ids": ids, "values": [entry[token].logprob for entry, token in zip(entries[1:], ids[1:], strict=True)]}
    engine.llm_engine.engine_core.shutdown()
    return result | {"tuned": len(configs._tuned), "package": configs.__file__}


def loading(case):
    """Builds the model, and its MTP draft if asked, and loads them. Nothing runs, so no kernel is needed."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    read, written, unfilled, ours = set(), set(), [], 0

    def storage(tensor):
        return tensor.untyped_storage().data_ptr()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            if not operation.is_view or operation is torch.ops.aten.to.dtype:
                read.update(storage(leaf) for leaf in tree_leaves(args) if torch.is_tensor(leaf))
            if operation._schema.is_mutable:
                written.add(storage(args[0]))
            return operation(*args, **(kwargs or {}))

    config = EngineArgs(**case["engine"]).create_engine_config()
    drafts = [config.speculative_config.draft_model_config] if config.speculative_config else []
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.init_distributed_environment(1, 0, f"file://{case['result']}.meeting", 0, "gloo")
        distributed.initialize_model_parallel()
        offered, models = {}, []
        for model_config in (config.model_config, *drafts):
            with torch.device(current_platform.device_type):
                models.append(model := initialize_model(config, model_config=model_config))
            weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
            offered = offered or {name: tensor.clone() for name, tensor in weights}
            empty = {name: value.data for name, value in model.named_parameters() if value.numel()}
            with Watch():
                model.load_weights(iter(offered.items()))
            now = dict(model.named_parameters())
            unfilled += [
                n
                for n, old in empty.items()
                if storage(old) not in written and storage(now.get(n, old)) == storage(old)
            ]
            # The plug-in's experts are no parameters yet, and this is where it counts them.
            for module in model.modules():
                if type(method := getattr(module, "quant_method", None)).__name__.startswith("Packed"):
                    method.process_weights_after_loading(module)
                    ours += 1
    return {
        "unread": [name for name, t in offered.items() if storage(t) not in read],
        "unfilled": unfilled,
        "served_by_us": ours,
    }


def answer(case):
    os.environ.update(case["environment"])
    log = os.open(case["log"], os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    try:
        result = {"log_probabilities": log_probabilities, "loading": loading}[case["task"]](case)
    except BaseException as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    Path(case["result"]).write_text(json.dumps(result))
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    from vllm import LLM  # noqa: F401

    for line in sys.stdin:
        if (child := os.fork()) == 0:
            answer(json.loads(line))
        os.waitpid(child, 0)
        print("answered", flush=True)
