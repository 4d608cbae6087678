"""A source's chat template, rendered in transformers' Jinja sandbox."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from quantizer.checkpoint import Store, read_json
from quantizer.core import QuantizeError

_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TODAY = datetime(2025, 1, 1)  # Some templates print the date, and the output's bytes must not depend on it.
_REMEDY = 'use records with "text" instead of "messages"'


def settings_of(store: Store, file: str) -> dict[str, Any]:
    return read_json(store, file) if file in store.files else {}


def spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class ChatTemplate:
    """Looked for only when a chat needs it."""

    def __init__(self, store: Store, settings: Mapping[str, Any]) -> None:
        self._store, self._settings = store, settings

    def _source(self) -> Any:
        if _TEMPLATE in self._store.files:
            return self._store.path(_TEMPLATE).read_text("utf-8-sig")
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}
        found = found.get("default") if isinstance(found, dict) else found
        return found or settings_of(self._store, _PROCESSOR_TEMPLATE).get("chat_template")

    @cached_property
    def _compiled(self) -> Any:
        try:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            source = self._source()
            compiled = source and _compile_jinja_template(source)
        except ImportError as error:
            raise QuantizeError(f"chats need transformers ({error}); install nibblewise's `eval` extra") from error
        except Exception as error:
            raise QuantizeError(f"the chat template of {self._store.name} is unusable ({error}); {_REMEDY}") from error
        if not compiled:
            raise QuantizeError(f"{self._store.name} has no chat template; copy a {_TEMPLATE} into it, or {_REMEDY}")
        return compiled

    @cached_property
    def _tokens(self) -> dict[str, str]:
        named = {**settings_of(self._store, "special_tokens_map.json"), **self._settings}
        return {k: spelling(v) for k, v in named.items() if k.endswith("_token") and isinstance(spelling(v), str)}

    def render(self, messages: Any, tools: Any) -> str:
        """Raises a ValueError if the messages are at fault."""
        if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
            raise ValueError("`messages` is not a list of objects with `role` and `content`")
        # An exported table has null for each key that a message lacks.
        messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
        if any(len(message) < 2 for message in messages):
            raise ValueError("a message has no `content`")
        template, tokens = self._compiled, self._tokens
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": False}
        try:
            return str(template.render(tokens | given, strftime_now=lambda form: _TODAY.strftime(form)))
        except Exception as error:
            raise ValueError(f"the chat template fails on it ({error})") from error
