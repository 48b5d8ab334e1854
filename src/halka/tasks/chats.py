"""Chats as a model reads them: through its tokenizer's template."""

from typing import Any

from halka.errors import DataError, brief

Chat = list[dict[str, Any]]

_SAMPLE = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "Thanks!"},
]


def rendered(tokenizer: Any, chat: Chat, tools: Any = None, to_answer: bool = False) -> str:
    """With `to_answer`, it ends where the model's answer begins."""
    if not all("role" in turn for turn in chat):
        raise DataError("a message of this chat has no role")
    try:
        return tokenizer.apply_chat_template(
            chat, tools=tools, tokenize=False, add_generation_prompt=to_answer
        )
    except Exception as error:  # a template raises what it likes
        raise DataError(f"the model's chat template refuses this chat ({brief(error)})") from error


def opening(tokenizer: Any, chat: Chat) -> str | None:
    """The text that asks for an answer to the chat; None without a template that takes it."""
    try:
        return rendered(tokenizer, chat, to_answer=True) if tokenizer.chat_template else None
    except DataError:
        return None


def sample_chat(tokenizer: Any) -> str | None:
    return opening(tokenizer, _SAMPLE)
