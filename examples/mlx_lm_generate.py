"""mlx-lm on the CPU, with its multiplications on thinmm.

Needs mlx-lm and, on Linux, mlx[cpu]. Run: python mlx_lm_generate.py "A question" [MODEL]
"""

import sys

import mlx_lm
import thinmm


def main(
    question: str = "What is the capital of France?",
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    model, tokenizer, *_ = mlx_lm.load(name)
    print(thinmm.accelerate(model))
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    mlx_lm.generate(model, tokenizer, prompt, max_tokens=64, verbose=True)


if __name__ == "__main__":
    main(*sys.argv[1:3])
