"""Streams a model's answers."""

from collections.abc import Callable, Iterable
from pathlib import Path

from quantizer.core import QuantizeError, log
from quantizer.core.devices import one_device
from quantizer.inference.loading import load_model, local_folder


def run(
    model: str | Path, prompts: Iterable[str], device: str | None, max_tokens: int, write: Callable[[str], None]
) -> None:
    """The prompts are the turns of one conversation."""
    folder, where = local_folder(model, {}), one_device(device)
    # A CPU multiplies 16-bit floats slowly.
    loaded = load_model(folder, {"device_map": where, "dtype": "float32" if where.type == "cpu" else "auto"})
    from transformers import AutoTokenizer, TextStreamer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise QuantizeError(f"the tokenizer of {model} cannot be read ({error})") from error
    if not tokenizer.chat_template:
        log.warning(f"{model} has no chat template, so it continues each prompt as plain text")
    streamer, messages = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), []
    streamer.on_finalized_text = lambda text, stream_end=False: write(text + "\n" * stream_end)
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        if tokenizer.chat_template:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        else:
            ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        if not ids.numel():
            raise QuantizeError(f"the tokenizer of {model} finds no token in the prompt; copy the source's tokenizer")
        ids = ids.to(where)
        output = loaded.generate(
            ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=max_tokens, streamer=streamer
        )
        answer = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
