"""Chat templates with the habits of real ones, and a tokenizer with SentencePiece's."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mechuq.model.tokens import Text
from tests import tiny


def template(turn, generation_prompt, start="{{ bos_token }}"):
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"


_TURN, _REPLY = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n", "<|start|>assistant\n"
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"

BRACKETS = template("[{{ m.role }}]\n{{ m.content }}<|end|>", "[assistant]\n")
SPACE_IN_REPLY = template("[{{ m.role }}] {{ m.content }}<|end|>", "[assistant]")  # as Mistral
SPACE_IN_PROMPT = template("{{ m.role }}: {{ m.content }}<|end|>", "assistant: ")
CHANNEL = template(  # as gpt-oss
    "<|start|>{{ m.role }}{{ '<channel>final' if m.role == 'assistant' }}<message>{{ m.content }}<|end|>",
    "<|start|>assistant",
)
SWITCHED_THINKING = template(  # as Qwen3
    "<|start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}"
    + _EMPTY_THOUGHT
    + "{% endif %}{{ m.content }}<|end|>\n",
    _REPLY + "{% if not enable_thinking %}" + _EMPTY_THOUGHT + "{% endif %}",
)
NEVER_THINKING = SWITCHED_THINKING.replace("not enable_thinking", "false")  # as Qwen3-Instruct
ALWAYS_THINKING = template(_TURN, _REPLY + "<think>\n")  # as DeepSeek-R1
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}"
_TOOLS = "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
TOOLS = template("<|start|>{{ m.role }}\n{{ m.content or '' }}" + _CALLS + "<|end|>\n", _REPLY, _TOOLS)
ALTERNATING = template(  # as Gemma
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    + _TURN,
    _REPLY,
)


def byte_level(chat_template=tiny.CHAT):
    return Text.of_tokenizer(tiny.tokenizer(chat_template))


def sentence_piece(chat_template=BRACKETS):
    """It adds BOS, and a space before a text's first word."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=200,
        special_tokens=["<s>", "<|end|>", "<|start|>"],
        initial_alphabet=["\n", *map(chr, range(33, 127))],
        show_progress=False,
    )
    core.train_from_iterator(["Lima The candidate is A My confidence Question Answer"], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|end|>")
    tokenizer.chat_template = chat_template
    return Text.of_tokenizer(tokenizer)
