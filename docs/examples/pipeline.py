"""A transformers pipeline takes a compiled model like any other."""

import transformers

import pycompile

name = "distilbert/distilgpt2"
model = pycompile.compile(transformers.AutoModelForCausalLM.from_pretrained(name))
generator = transformers.pipeline("text-generation", model=model, tokenizer=name)

answer = generator("The capital of Germany is", max_new_tokens=12, do_sample=False)
print(answer)
