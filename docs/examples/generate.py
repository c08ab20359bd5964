"""Text generation. `generate` is the model's own method; the steps that it takes run compiled."""

import transformers

import pycompile

name = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = pycompile.compile(transformers.AutoModelForCausalLM.from_pretrained(name, device_map="auto"))

prompt = tokenizer("I love you because", return_tensors="pt").to(model.device)
text = tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False)[0])
print(text)
